{{- $metrics := dict "ctx" "kvbaton_queued_prompt_tokens" "gen" "kvbaton_kv_pool_usage_ratio" }}
{{- range $role := include "kvbaton.workers" . | splitList " " }}
{{- $scaling := (get $.Values $role).autoscaling }}
{{- if $scaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "kvbaton.metadata" (dict "Release" $.Release "Chart" $.Chart "role" $role) | nindent 2 }}
spec:
  {{- $worker := dict "Values" $.Values "Release" $.Release "role" $role }}
  {{- if include "kvbaton.spansHosts" $worker }}
  scaleTargetRef: {apiVersion: leaderworkerset.x-k8s.io/v1, kind: LeaderWorkerSet, name: {{ include "kvbaton.group" $worker }}}
  {{- else }}
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "kvbaton.name" $ }}-{{ $role }}}
  {{- end }}
  minReplicas: {{ $scaling.minReplicas }}
  maxReplicas: {{ $scaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: {{ get $metrics $role }}}
        target: {type: AverageValue, averageValue: {{ include "kvbaton.text" $scaling.target | quote }}}
  {{- with $scaling.behavior }}
  behavior: {{ toJson . }}
  {{- end }}
{{- end }}
{{- end }}
