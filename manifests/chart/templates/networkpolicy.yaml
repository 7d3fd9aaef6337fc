{{- if .Values.networkPolicy.enabled }}
{{- range $part := list "agent" "controller" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "berth.metadata" (list $ $part) | nindent 2 }}
  namespace: {{ $.Release.Namespace }}
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: berth-{{ $part }}
  ingress:
    - ports: [{port: 8931}]
      {{- with $.Values.networkPolicy.metricsFrom }}
      from: {{ toJson . }}
      {{- end }}
  {{- if eq $part "agent" }}
    - ports: [{port: 8929}]
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: berth-controller
    - ports: [{port: 8932}]
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: berth-agent
  # An agent calls only other agents, to copy a volume.
  egress:
    - ports: [{port: 8932}]
      to:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: berth-agent
  policyTypes: [Ingress, Egress]
  {{- else }}
  policyTypes: [Ingress]
  {{- end }}
{{- end }}
{{- end }}
