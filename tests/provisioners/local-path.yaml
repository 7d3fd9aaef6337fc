# Shaped like local-path-provisioner's stock class and ConfigMap.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: local-path
provisioner: rancher.io/local-path
volumeBindingMode: WaitForFirstConsumer
reclaimPolicy: Delete
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: local-path-config
data:
  config.json: |-
    {"nodePathMap": [{"node": "DEFAULT_PATH_FOR_NON_LISTED_NODES", "paths": ["/opt/local-path-provisioner"]}]}
  setup: |-
    #!/bin/sh
    install -d -m 777 "$VOL_DIR"
  teardown: |-
    #!/bin/sh
    rm -r "$VOL_DIR"
  helperPod.yaml: |-
    {apiVersion: v1, kind: Pod, spec: {containers: [{name: helper, image: busybox}]}}
