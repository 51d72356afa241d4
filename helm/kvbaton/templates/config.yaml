apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "kvbaton.metadata" . | nindent 2 }}
data:
  config.yaml: |
    {{- include "kvbaton.config" . | nindent 4 }}
