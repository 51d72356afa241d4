{{- $test := dict "Values" .Values "Release" .Release "Chart" .Chart "role" "test" "name" "test" -}}
apiVersion: v1
kind: Pod
metadata:
  {{- include "kvbaton.metadata" $test | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "kvbaton.podSpec" $test | nindent 2 }}
  restartPolicy: Never
  containers:
    - {{ include "kvbaton.container" $test | indent 6 | trim }}
      args: {{ toJson .Values.test.args }}
      resources:
        requests: {cpu: 100m, memory: 128Mi}
        limits: {memory: 256Mi}
