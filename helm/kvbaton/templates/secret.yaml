{{- if not .Values.secrets.cluster.name }}
---
{{ include "kvbaton.secret" (dict "Release" .Release "Chart" .Chart "role" "cluster" "key" .Values.secrets.cluster.key) }}
{{- end }}

{{- if and (include "kvbaton.apiKeySecret" .) (not .Values.secrets.apiKey.name) }}
---
{{ include "kvbaton.secret" (dict "Release" .Release "Chart" .Chart "role" "api" "key" .Values.secrets.apiKey.key) }}
{{- end }}

{{/* A random Secret, with one `key`. Clients and running pods hold its value, so an upgrade keeps the one that is there. */}}
{{- define "kvbaton.secret" -}}
{{- $name := print (include "kvbaton.name" .) "-" .role -}}
{{- $kept := lookup "v1" "Secret" .Release.Namespace $name | dig "data" dict -}}
apiVersion: v1
kind: Secret
metadata:
  {{- include "kvbaton.metadata" . | nindent 2 }}
data:
  {{ quote .key }}: {{ get $kept .key | default (values $kept | first) | default (randAlphaNum 48 | b64enc) | quote }}
{{- end }}
