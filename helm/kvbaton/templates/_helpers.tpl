{{/* A template that is about one role takes a dict of Values, Release, Chart and role.

A role is router, ctx, gen or test. In a worker that spans hosts, ctx and gen are the leaders' pods alone, and the
others have the role ctx-ranks or gen-ranks. */}}

{{/* Short enough for "-router" and "-cluster" to follow. */}}
{{- define "kvbaton.name" -}}
{{- ternary .Release.Name (printf "%s-kvbaton" .Release.Name) (contains "kvbaton" .Release.Name) | replace "." "-" | trunc 55 | trimSuffix "-" -}}
{{- end }}

{{- define "kvbaton.selector" -}}
app.kubernetes.io/name: kvbaton
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- with .role }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- end }}

{{- define "kvbaton.labels" -}}
{{ include "kvbaton.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{/* The name, namespace and labels of an object, which is named after its role if it has one. */}}
{{- define "kvbaton.metadata" -}}
name: {{ include "kvbaton.name" . | trunc (.role | default "" | len | sub 62 | int) }}{{ with .role }}-{{ . }}{{ end }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "kvbaton.labels" . | nindent 2 }}
{{- end }}

{{/* A scalar as text. Helm's own way would write a million as 1e+06. */}}
{{- define "kvbaton.text" -}}
{{- kindIs "string" . | ternary . (toJson .) -}}
{{- end }}

{{/* The worker roles that are on, separated by spaces. */}}
{{- define "kvbaton.workers" -}}
{{- ternary "ctx gen" "gen" .Values.ctx.enabled -}}
{{- end }}

{{- define "kvbaton.section" -}}
{{- ternary "context_servers" "generation_servers" (hasPrefix "ctx" .role) -}}
{{- end }}

{{/* Takes a role and a `key` of the config that counts ranks or hosts. */}}
{{- define "kvbaton.size" -}}
{{- $section := get .Values.config (include "kvbaton.section" .) | default dict -}}
{{- get $section .key | default (get .Values.config .key) | default 1 | int -}}
{{- end }}

{{/* Not empty if a role's workers span hosts, and so are a LeaderWorkerSet. */}}
{{- define "kvbaton.spansHosts" -}}
{{- if and (ne .role "router") (ne (include "kvbaton.size" (dict "Values" .Values "role" .role "key" "num_hosts")) "1") }}true{{ end -}}
{{- end }}

{{/* The roles of all the workers' pods, separated by spaces. */}}
{{- define "kvbaton.workerPods" -}}
{{- include "kvbaton.workers" . -}}
{{- range $role := include "kvbaton.workers" . | splitList " " -}}
{{- if include "kvbaton.spansHosts" (dict "Values" $.Values "role" $role) }} {{ $role }}-ranks{{ end -}}
{{- end -}}
{{- end }}

{{/* A role's LeaderWorkerSet. Its controller makes a Service of this name, so it cannot be the role's own. It also adds
a number to name StatefulSets, which must stay within 52 characters. */}}
{{- define "kvbaton.group" -}}
{{- include "kvbaton.name" . | trunc 38 }}-{{ .role }}-group
{{- end }}

{{/* How many sidecar containers a role's pod has: one for each of its ranks, unless the worker starts them itself. */}}
{{- define "kvbaton.sidecars" -}}
{{- $sizes := list -}}
{{- range list "tensor_parallel_size" "pipeline_parallel_size" "num_hosts" -}}
{{- $sizes = include "kvbaton.size" (dict "Values" $.Values "role" $.role "key" .) | append $sizes -}}
{{- end -}}
{{- $ranks := mul (index $sizes 0) (index $sizes 1) -}}
{{- if eq .role "router" -}}
0
{{- else if mod $ranks (last $sizes) -}}
{{- fail (printf "num_hosts %s should divide the %d ranks of %s" (last $sizes) $ranks .role) -}}
{{- else -}}
{{- ternary 0 (div $ranks (last $sizes)) .Values.sidecar.inWorker -}}
{{- end -}}
{{- end }}

{{/* Not empty if a role has a disk tier whose folder is the chart's to provide. */}}
{{- define "kvbaton.hasDiskCache" -}}
{{- $section := get .Values.config (include "kvbaton.section" .) | default dict -}}
{{- $cache := mustMergeOverwrite (.Values.config.kv_cache_config | default dict | deepCopy) ($section.kv_cache_config | default dict) -}}
{{- if and (has (trimSuffix "-ranks" .role) (list "ctx" "gen")) $cache.disk_cache_size (not $cache.disk_cache_path) }}yes{{ end -}}
{{- end }}

{{/* The name of the Secret with the API's keys. Empty if clients need none. */}}
{{- define "kvbaton.apiKeySecret" -}}
{{- if .Values.secrets.apiKey.name -}}
{{- .Values.secrets.apiKey.name -}}
{{- else if not (or .Values.tls.api.mutual .Values.allowAnonymous) -}}
{{- include "kvbaton.name" . }}-api
{{- end -}}
{{- end }}

{{/* A worker's drain, and time to exit after it. The default is the server's own. */}}
{{- define "kvbaton.stopSeconds" -}}
{{- div (.Values.config.drain_timeout_ms | default 20000) 1000 | add 10 -}}
{{- end }}

{{- define "kvbaton.url" -}}
http{{ if .Values.tls.api.secretName }}s{{ end }}://{{ include "kvbaton.name" . }}.{{ .Release.Namespace }}.svc:{{ .Values.service.port }}
{{- end }}

{{/* The config file: the user's, with where the workers are. Their number is not in it, so scaling rolls no pod. */}}
{{- define "kvbaton.config" -}}
{{- $config := deepCopy .Values.config -}}
{{- $hasDiskCache := false -}}
{{- range $key := list "hostname" "port" "grpc_port" -}}
{{- if hasKey $config $key }}{{ fail (printf "config.%s is the chart's to set: remove it, and see `service`" $key) }}{{ end -}}
{{- end -}}
{{- range $role := list "ctx" "gen" -}}
{{- $name := include "kvbaton.section" (dict "role" $role) -}}
{{- $section := get $config $name | default dict -}}
{{- range $key := list "num_instances" "urls" "dns" -}}
{{- if hasKey $section $key }}{{ fail (printf "config.%s.%s is the chart's to set: remove it, and set %s.replicas" $name $key $role) }}{{ end -}}
{{- end -}}
{{- if contains $role (include "kvbaton.workers" $) -}}
{{- $host := printf "%s-%s.%s.svc.%s." (include "kvbaton.name" $) $role $.Release.Namespace $.Values.clusterDomain -}}
{{- $_ := set $section "dns" (printf "%s:8001" $host) -}}
{{- else -}}
{{- $_ := set $section "num_instances" 0 -}}
{{- end -}}
{{- if include "kvbaton.hasDiskCache" (dict "Values" $.Values "role" $role) -}}
{{- $_ := set $section "kv_cache_config" (set ($section.kv_cache_config | default dict) "disk_cache_path" "/kv-cache") -}}
{{- $hasDiskCache = true -}}
{{- end -}}
{{- $_ := set $config $name $section -}}
{{- end -}}
{{- if and .Values.diskCache.volume (not $hasDiskCache) -}}
{{- fail "diskCache.volume needs config.kv_cache_config.disk_cache_size, and no disk_cache_path" -}}
{{- end -}}
{{- /* A router with no key answers only to the names that it is given. */ -}}
{{- if .Values.allowAnonymous -}}
{{- $hosts := $config.allowed_hosts | default list -}}
{{- if kindIs "string" $hosts }}{{ $hosts = list $hosts }}{{ end -}}
{{- $host := include "kvbaton.name" . -}}
{{- range list .Release.Namespace "svc" .Values.clusterDomain -}}
{{- $hosts = append $hosts $host -}}
{{- $host = print $host "." . -}}
{{- end -}}
{{- $_ := set $config "allowed_hosts" (concat $hosts (list $host .Values.ingress.host) | compact) -}}
{{- end -}}
{{- toYaml $config -}}
{{- end }}
