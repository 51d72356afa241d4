apiVersion: v1
kind: Service
metadata:
  {{- include "kvbaton.metadata" . | nindent 2 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "kvbaton.selector" (dict "Release" .Release "role" "router") | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
    - {name: grpc, port: {{ .Values.service.grpcPort }}, targetPort: grpc}

{{- range $role := print "router " (include "kvbaton.workerPods" .) | splitList " " }}
{{- $pods := dict "Values" $.Values "Release" $.Release "Chart" $.Chart "role" $role }}
---
# One address for each pod: routers find the workers here, and Prometheus finds every pod.
apiVersion: v1
kind: Service
metadata:
  {{- include "kvbaton.metadata" $pods | nindent 2 }}
spec:
  clusterIP: None
  # A worker tells the routers itself when it is ready or draining, sooner than a cached DNS answer would.
  publishNotReadyAddresses: true
  selector:
    {{- include "kvbaton.selector" $pods | nindent 4 }}
  ports:
    - {name: grpc, port: {{ ternary 50051 8001 (eq $role "router") }}}
    - {name: metrics, port: 9400}
    {{- range include "kvbaton.sidecars" $pods | atoi | until }}
    - {name: sidecar-{{ . }}, port: {{ add 9401 . }}}
    {{- end }}
{{- end }}
