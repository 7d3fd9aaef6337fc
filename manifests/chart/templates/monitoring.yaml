{{- define "berth.monitoringMetadata" -}}
name: berth
namespace: {{ (first .).Release.Namespace }}
labels: {{ merge (dict "app.kubernetes.io/part-of" "berth") (last .) | toJson }}
{{- end }}
{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "berth.monitoringMetadata" (list . .Values.monitoring.labels) | nindent 2 }}
spec:
  selector:
    matchExpressions:
      - {key: app.kubernetes.io/name, operator: In, values: [berth-agent, berth-controller]}
  podMetricsEndpoints:
    - {{ .Files.Get "files/scrape.yaml" | fromYaml | toJson }}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "berth.monitoringMetadata" (list . .Values.monitoring.labels) | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "berth.monitoringMetadata" (list . .Values.monitoring.dashboardLabels) | nindent 2 }}
data:
  berth.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
