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
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "kvbaton.name" $ }}-{{ $role }}}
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
