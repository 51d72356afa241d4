{{- $router := dict "Values" .Values "Release" .Release "Chart" .Chart "role" "router" "name" "router" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kvbaton.metadata" $router | nindent 2 }}
spec:
  {{- include "kvbaton.rollout" $router | nindent 2 }}
  template:
    metadata:
      {{- include "kvbaton.podMetadata" $router | nindent 6 }}
    spec:
      {{- include "kvbaton.podSpec" $router | nindent 6 }}
      {{- /* The default is for `helm upgrade --reuse-values`, which does not read values.yaml. */}}
      {{- $drain := max (.Values.router.drainSeconds | default 3600) (include "kvbaton.stopSeconds" .) }}
      terminationGracePeriodSeconds: {{ add .Values.router.preStopSeconds $drain }}
      containers:
        - {{ include "kvbaton.container" $router | indent 10 | trim }}
          args:
            - router
            - --config=/etc/kvbaton/config/config.yaml
            - "--host=::"  # not only the pod's address, as `kubectl port-forward` dials its loopback
            - --port=8000
            - --grpc-port=50051
            - --health-port=8081
            - --metrics-port=9400
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9400}
          # Not readiness: a router is not to be restarted because its workers are slow to load.
          startupProbe:
            grpc: {port: 8081, service: liveness}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: {{ div (add1 .Values.startupSeconds) 2 }}
          {{- include "kvbaton.readiness" 8081 | nindent 10 }}
          {{- include "kvbaton.liveness" 8081 | nindent 10 }}
          {{- with .Values.router.preStopSeconds }}
          lifecycle:
            preStop:
              sleep: {seconds: {{ . }}}
          {{- end }}
          resources: {{ toJson .Values.router.resources }}
