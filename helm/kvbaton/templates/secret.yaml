{{- if not .Values.secrets.cluster.name }}
{{- $name := print (include "kvbaton.name" .) "-cluster" }}
{{- /* Old and new pods call each other during a rollout, so an upgrade keeps the secret that is there. */}}
{{- $kept := lookup "v1" "Secret" .Release.Namespace $name | dig "data" dict | values | first }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "kvbaton.metadata" (dict "Release" .Release "Chart" .Chart "role" "cluster") | nindent 2 }}
data:
  {{ quote .Values.secrets.cluster.key }}: {{ $kept | default (randAlphaNum 48 | b64enc) | quote }}
{{- end }}
