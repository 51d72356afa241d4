{{/* What the pods have in common. Each of these takes a role, and the last two also the container's `name`. */}}

{{/* `pod`, with the role's own over it. */}}
{{- define "kvbaton.pod" -}}
{{- dig (trimSuffix "-ranks" .role) "pod" dict .Values.AsMap | deepCopy | mustMergeOverwrite (deepCopy .Values.pod) | toYaml -}}
{{- end }}

{{/* A Deployment's spec, as far as its pods' template. */}}
{{- define "kvbaton.rollout" -}}
{{- $own := get .Values .role -}}
{{- if not (dig "autoscaling" "enabled" false $own) -}}
replicas: {{ $own.replicas }}
{{ end -}}
minReadySeconds: {{ $own.minReadySeconds }}
progressDeadlineSeconds: {{ add .Values.startupSeconds $own.minReadySeconds 600 }}
strategy:
  type: RollingUpdate
  rollingUpdate: {{ toJson $own.rollingUpdate }}
selector:
  matchLabels:
    {{- include "kvbaton.selector" . | nindent 4 }}
{{- end }}

{{- define "kvbaton.podMetadata" -}}
{{- $pod := include "kvbaton.pod" . | fromYaml -}}
labels:
  {{- merge (include "kvbaton.labels" . | fromYaml) ($pod.labels | default dict) | toYaml | nindent 2 }}
annotations:
  {{- merge (dict "checksum/config" (include "kvbaton.config" . | sha256sum)) ($pod.annotations | default dict) | toYaml | nindent 2 }}
{{- end }}

{{/* A pod's spec, but for its containers. */}}
{{- define "kvbaton.podSpec" -}}
{{- $pod := include "kvbaton.pod" . | fromYaml -}}
{{- $name := include "kvbaton.name" . -}}
{{- $serves := ne .role "test" -}}
{{ omit $pod "labels" "annotations" "env" "volumes" "volumeMounts" "containerSecurityContext" | toYaml }}
automountServiceAccountToken: false
enableServiceLinks: false
{{- with .Values.secrets.imagePull }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
volumes:
  - {name: tmp, emptyDir: {}}
  {{- if $serves }}
  - {name: config, configMap: {name: {{ $name }}}}
  {{- $claim := ternary (dict "persistentVolumeClaim" (dict "claimName" (print $name "-cache"))) (dict "emptyDir" dict) .Values.cache.claim.create }}
  - {{ merge (dict "name" "cache") (.Values.cache.volume | default $claim) | toJson }}
  {{- if include "kvbaton.hasDiskCache" . }}
  - {{ merge (dict "name" "kv-cache") (.Values.diskCache.volume | default (dict "emptyDir" dict)) | toJson }}
  {{- end }}
  {{- with .Values.models.volume }}
  - {{ merge (dict "name" "models") . | toJson }}
  {{- end }}
  {{- with .Values.tls.cluster.secretName }}
  - {name: cluster-tls, secret: {secretName: {{ quote . }}, defaultMode: 288}}  # 0440
  {{- end }}
  {{- end }}
  {{- with and (has .role (list "router" "test")) .Values.tls.api.secretName }}
  - {name: api-tls, secret: {secretName: {{ quote . }}, defaultMode: 288}}
  {{- end }}
  {{- range $pod.volumes }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{/* A container, but for its arguments, ports, probes and resources. It gets only the secrets that it uses. */}}
{{- define "kvbaton.container" -}}
{{- $pod := include "kvbaton.pod" . | fromYaml -}}
name: {{ .name }}
image: {{ .Values.image.tag | default .Chart.AppVersion | include "kvbaton.text" | print .Values.image.repository ":" | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext: {{ toJson $pod.containerSecurityContext }}
terminationMessagePolicy: FallbackToLogsOnError
env:
  - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
  {{- range $name, $value := mustMergeOverwrite (include "kvbaton.env" . | fromYaml) ($pod.env | default dict) }}
  {{- if kindIs "map" $value }}
  - {{ merge (dict "name" $name) $value | toJson }}
  {{- else if not (kindIs "invalid" $value) }}
  - {{ dict "name" $name "value" (include "kvbaton.text" $value) | toJson }}
  {{- end }}
  {{- end }}
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  {{- if has .name (list "router" "ctx" "gen") }}
  - {name: config, mountPath: /etc/kvbaton/config, readOnly: true}
  - {name: cache, mountPath: /cache}
  {{- if .Values.models.volume }}
  - {name: models, mountPath: /models, readOnly: true}
  {{- end }}
  {{- end }}
  {{- if include "kvbaton.hasDiskCache" . }}
  - {name: kv-cache, mountPath: /kv-cache}
  {{- end }}
  {{- if and (ne .name "test") .Values.tls.cluster.secretName }}
  - {name: cluster-tls, mountPath: /etc/kvbaton/cluster-tls, readOnly: true}
  {{- end }}
  {{- if and (has .name (list "router" "test")) .Values.tls.api.secretName }}
  - {name: api-tls, mountPath: /etc/kvbaton/api-tls, readOnly: true}
  {{- end }}
  {{- range $pod.volumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{- define "kvbaton.env" -}}
{{- $secrets := .Values.secrets -}}
{{- $tls := .Values.tls -}}
HOME: /tmp
{{- if has .name (list "router" "ctx" "gen") }}
HF_HOME: /cache/huggingface
KVBATON_CACHE: /cache/kvbaton
{{- if $secrets.hubToken.name }}
HF_TOKEN: {valueFrom: {secretKeyRef: {{ toJson $secrets.hubToken }}}}
{{- end }}
{{- end }}

{{- if ne .name "test" }}
{{- $name := $secrets.cluster.name | default (print (include "kvbaton.name" .) "-cluster") }}
KVBATON_CLUSTER_SECRET: {valueFrom: {secretKeyRef: {{ dict "name" $name "key" $secrets.cluster.key | toJson }}}}
{{- if $tls.cluster.secretName }}
KVBATON_CLUSTER_TLS_CERT: /etc/kvbaton/cluster-tls/tls.crt
KVBATON_CLUSTER_TLS_KEY: /etc/kvbaton/cluster-tls/tls.key
KVBATON_CLUSTER_TLS_CA: /etc/kvbaton/cluster-tls/ca.crt
KVBATON_CLUSTER_TLS_NAME: {{ quote $tls.cluster.serverName }}
{{- end }}
{{- end }}

{{- with and (has .name (list "router" "test")) (include "kvbaton.apiKeySecret" .) }}
KVBATON_API_KEY: {valueFrom: {secretKeyRef: {{ dict "name" . "key" $secrets.apiKey.key | toJson }}}}
{{- end }}
{{- if and (eq .name "router") .Values.allowAnonymous }}
KVBATON_ALLOW_ANONYMOUS: "1"
{{- end }}

{{- if and (eq .name "router") $tls.api.secretName }}
KVBATON_TLS_CERT: /etc/kvbaton/api-tls/tls.crt
KVBATON_TLS_KEY: /etc/kvbaton/api-tls/tls.key
{{- if $tls.api.mutual }}
KVBATON_TLS_CLIENT_CA: /etc/kvbaton/api-tls/ca.crt
{{- end }}
{{- end }}

{{- if eq .name "test" }}
KVBATON_URL: {{ include "kvbaton.url" . }}
{{- if $tls.api.secretName }}
KVBATON_TLS_CA: /etc/kvbaton/api-tls/ca.crt
KVBATON_TLS_CLIENT_CERT: /etc/kvbaton/api-tls/tls.crt
KVBATON_TLS_CLIENT_KEY: /etc/kvbaton/api-tls/tls.key
{{- end }}
{{- end }}
{{- end }}

{{/* Takes a health port. A process that does not answer cannot drain, so it gets no time to. */}}
{{- define "kvbaton.liveness" -}}
livenessProbe:
  grpc: {port: {{ . }}, service: liveness}
  periodSeconds: 10
  timeoutSeconds: 5
  terminationGracePeriodSeconds: 5
{{- end }}

{{- define "kvbaton.readiness" -}}
readinessProbe:
  grpc: {port: {{ . }}}
  periodSeconds: 2
  timeoutSeconds: 5
{{- end }}
