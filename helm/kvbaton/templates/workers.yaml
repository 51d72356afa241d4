{{- range $role := include "kvbaton.workers" . | splitList " " }}
{{- $worker := dict "Values" $.Values "Release" $.Release "Chart" $.Chart "role" $role }}
{{- $own := get $.Values $role }}
---
{{- if include "kvbaton.spansHosts" $worker }}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  {{- set (include "kvbaton.metadata" $worker | fromYaml) "name" (include "kvbaton.group" $worker) | toYaml | nindent 2 }}
spec:
  {{- if not $own.autoscaling.enabled }}
  replicas: {{ $own.replicas }}
  {{- end }}
  # A leader is ready only once the others have joined it.
  startupPolicy: LeaderCreated
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {{ toJson $own.rollingUpdate }}
  leaderWorkerTemplate:
    size: {{ include "kvbaton.size" (set (omit $worker) "key" "num_hosts") }}
    # A worker's containers end together by themselves, and meet again when the kubelet restarts them. New pods would
    # only lose their downloads, and would be made for a sidecar's restart too.
    restartPolicy: None
    leaderTemplate:
      {{- include "kvbaton.workerPod" $worker | nindent 6 }}
    workerTemplate:
      {{- include "kvbaton.workerPod" (set (omit $worker) "role" (print $role "-ranks")) | nindent 6 }}
{{- else }}
{{- if $own.interface }}{{ fail (printf "%s.interface is for a worker whose num_hosts is above 1" $role) }}{{ end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kvbaton.metadata" $worker | nindent 2 }}
spec:
  {{- include "kvbaton.rollout" $worker | nindent 2 }}
  template:
    {{- include "kvbaton.workerPod" $worker | nindent 4 }}
{{- end }}
{{- end }}
