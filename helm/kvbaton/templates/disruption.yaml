{{- range $role := print "router " (include "kvbaton.workers" .) | splitList " " }}
{{- $pods := dict "Values" $.Values "Release" $.Release "Chart" $.Chart "role" $role }}
{{- $budget := (get $.Values $role).disruptionBudget }}
{{- if $budget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "kvbaton.metadata" $pods | nindent 2 }}
spec:
  maxUnavailable: {{ toJson $budget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
    {{- if include "kvbaton.spansHosts" $pods }}
      {{- include "kvbaton.selector" (omit $pods "role") | nindent 6 }}
    # To evict any of a worker's pods is to stop that worker.
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [{{ $role }}, {{ $role }}-ranks]}
    {{- else }}
      {{- include "kvbaton.selector" $pods | nindent 6 }}
    {{- end }}
{{- end }}
{{- end }}
