{{- range $role := print "router " (include "kvbaton.workers" .) | splitList " " }}
{{- $pods := dict "Release" $.Release "Chart" $.Chart "role" $role }}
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
      {{- include "kvbaton.selector" $pods | nindent 6 }}
{{- end }}
{{- end }}
