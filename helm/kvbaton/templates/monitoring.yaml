{{- $metadata := include "kvbaton.metadata" . | fromYaml }}

{{- with .Values.monitoring.serviceMonitor }}
{{- if .enabled }}
{{- $interval := .interval }}
{{- $sidecars := 0 }}
{{- range include "kvbaton.workers" $ | splitList " " }}
{{- $sidecars = include "kvbaton.sidecars" (dict "Values" $.Values "role" .) | max $sidecars }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- merge (deepCopy $metadata) (pick . "labels") | toYaml | nindent 2 }}
spec:
  jobLabel: app.kubernetes.io/instance
  selector:
    matchLabels:
      {{- include "kvbaton.selector" $ | nindent 6 }}
  endpoints:
    - {port: metrics, interval: {{ quote $interval }}}
    {{- range int $sidecars | until }}
    - {port: sidecar-{{ . }}, interval: {{ quote $interval }}}
    {{- end }}
{{- end }}
{{- end }}

{{- with .Values.monitoring.rules }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- merge (deepCopy $metadata) (pick . "labels") | toYaml | nindent 2 }}
spec:
  {{- $.Files.Get "files/rules.yaml" | nindent 2 }}
{{- end }}
{{- end }}

{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- merge (dict "name" (print $metadata.name "-dashboard")) $metadata (pick . "labels") | toYaml | nindent 2 }}
data:
  kvbaton.json: {{ $.Files.Get "files/dashboard.json" | toJson }}
{{- end }}
{{- end }}
