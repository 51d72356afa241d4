{{- with .Values.cache.claim }}
{{- if .create }}
{{- if $.Values.cache.volume }}{{ fail "set only one of cache.volume and cache.claim.create" }}{{ end }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "kvbaton.metadata" (dict "Release" $.Release "Chart" $.Chart "role" "cache") | nindent 2 }}
spec:
  accessModes: {{ toJson .accessModes }}
  {{- with .storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .size }}}
{{- end }}
{{- end }}
