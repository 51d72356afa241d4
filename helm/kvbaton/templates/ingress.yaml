{{- with .Values.ingress }}
{{- if .enabled }}
{{- $host := required "an Ingress needs ingress.host" .host }}
{{- if $.Values.tls.api.mutual }}{{ fail "an Ingress has no client certificate: turn off tls.api.mutual or ingress.enabled" }}{{ end }}
{{- $protocol := ternary "HTTP" "HTTPS" (empty $.Values.tls.api.secretName) }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "kvbaton.metadata" $ | nindent 2 }}
  annotations:
    {{- merge (.annotations | default dict | deepCopy) (dict "nginx.ingress.kubernetes.io/backend-protocol" $protocol) | toYaml | nindent 4 }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with .tlsSecretName }}
  tls:
    - {hosts: [{{ quote $host }}], secretName: {{ quote . }}}
  {{- end }}
  rules:
    - host: {{ quote $host }}
      http:
        paths:
          {{- range .paths }}
          - path: {{ quote . }}
            pathType: Prefix
            backend:
              service: {name: {{ include "kvbaton.name" $ }}, port: {name: http}}
          {{- end }}
{{- end }}
{{- end }}
