# How the PodMonitor scrapes. A series' own namespace and node win over those of the pod that reports it.
port: http
honorLabels: true
relabelings:
  - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node, action: replace}
