{{/* The template of a worker's pod. Takes a role. */}}
{{- define "kvbaton.workerPod" -}}
{{- $worker := set (omit .) "name" (trimSuffix "-ranks" .role) -}}
{{- $own := get .Values $worker.name -}}
{{- $resources := $own.resources | default dict -}}
metadata:
  {{- include "kvbaton.podMetadata" . | nindent 2 }}
spec:
  {{- include "kvbaton.podSpec" $worker | nindent 2 }}
  terminationGracePeriodSeconds: {{ include "kvbaton.stopSeconds" $ }}
  {{- with include "kvbaton.sidecars" $worker | atoi | until }}
  # Native sidecars, which the kubelet stops only after the worker has drained. The pool is passed as a descriptor,
  # over a socket in /tmp.
  initContainers:
    {{- range $rank := . }}
    - {{ include "kvbaton.container" (set (omit $worker) "name" (print "sidecar-" $rank)) | indent 6 | trim }}
      restartPolicy: Always
      args:
        - sidecar
        - $(POD_IP):8001
        - --rank={{ $rank }}
        - --socket=/tmp/sidecar.sock
        - --port={{ add 8100 $rank }}
        - --health-port={{ add 8200 $rank }}
        - --metrics-port={{ add 9401 $rank }}
      ports:
        - {name: sidecar-{{ $rank }}, containerPort: {{ add 9401 $rank }}}
      startupProbe:
        grpc: {port: {{ add 8200 $rank }}, service: liveness}
        periodSeconds: 1
        timeoutSeconds: 5
        failureThreshold: 120
      {{- include "kvbaton.liveness" (add 8200 $rank) | nindent 6 }}
      resources: {{ merge ($.Values.sidecar.resources | default dict | deepCopy) (dict "limits" (pick ($resources.limits | default dict) "memory")) | toJson }}
    {{- end }}
  {{- end }}
  containers:
    - {{ include "kvbaton.container" $worker | indent 6 | trim }}
      args:
        - {{ $worker.name }}
        - --config=/etc/kvbaton/config/config.yaml
        - --listen=$(POD_IP):8001
        - --socket=/tmp/sidecar.sock
        - --health-port=8081
        - --metrics-port=9400
        {{- if hasSuffix "-ranks" .role }}
        # The LeaderWorkerSet's controller sets these variables.
        - --host-index=$(LWS_WORKER_INDEX)
        - --leader=$(LWS_LEADER_ADDRESS):8001
        {{- end }}
        {{- with and (include "kvbaton.spansHosts" .) $own.interface }}
        - {{ print "--interface=" . | quote }}
        {{- end }}
        {{- if $.Values.sidecar.inWorker }}
        - --start-sidecars
        - --sidecar-port=8100
        {{- end }}
      ports:
        - {name: grpc, containerPort: 8001}
        - {name: metrics, containerPort: 9400}
      startupProbe:
        grpc: {port: 8081}
        periodSeconds: 2
        timeoutSeconds: 5
        failureThreshold: {{ div (add1 $.Values.startupSeconds) 2 }}
      {{- include "kvbaton.readiness" 8081 | nindent 6 }}
      {{- include "kvbaton.liveness" 8081 | nindent 6 }}
      resources: {{ toJson $resources }}
{{- end }}
