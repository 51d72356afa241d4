{{- with .Values.networkPolicy }}
{{- if .enabled }}
{{- $policy := . }}
{{- range $role := print "router " (include "kvbaton.workerPods" $) | splitList " " }}
{{- $pods := dict "Values" $.Values "Release" $.Release "Chart" $.Chart "role" $role }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "kvbaton.metadata" $pods | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "kvbaton.selector" $pods | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- if eq $role "router" }}
    - ports: [{port: 8000}, {port: 50051}]
      {{- with $policy.clients }}
      from:
        - {{ include "kvbaton.peer" (list $ "test") }}
        {{- range . }}
        - {{ toJson . }}
        {{- end }}
      {{- end }}
    {{- else }}
    {{- if not (hasSuffix "-ranks" $role) }}
    - ports: [{port: 8001}]
      from:
        - {{ include "kvbaton.peer" (list $ "router") }}
    {{- end }}
    # Any worker reads KV from any other, and a worker's own pods exchange hidden states. On any port: UCX, gloo and NCCL
    # pick their own, and connect in both directions.
    - from:
        {{- range include "kvbaton.workerPods" $ | splitList " " }}
        - {{ include "kvbaton.peer" (list $ .) }}
        {{- end }}
    {{- end }}
    - ports:
        {{- range include "kvbaton.sidecars" $pods | atoi | add1 | int | until }}
        - port: {{ add 9400 . }}
        {{- end }}
      {{- with $policy.scrapers }}
      from: {{ toJson . }}
      {{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes the root and a role. */}}
{{- define "kvbaton.peer" -}}
{podSelector: {matchLabels: {{ include "kvbaton.selector" (dict "Release" (first .).Release "role" (last .)) | fromYaml | toJson }}}}
{{- end }}
