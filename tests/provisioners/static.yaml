# Shaped like what the static provisioner's chart makes for two classes.
apiVersion: v1
kind: ConfigMap
metadata:
  name: local-static-provisioner-config
data:
  setPVOwnerRef: "true"
  useJobForCleaning: "yes"
  storageClassMap: |
    static-disks:
      hostDir: /mnt/static-disks
      mountDir: /mnt/static-disks
    static-raw:
      hostDir: /mnt/static-raw
      mountDir: /mnt/static-raw
      volumeMode: Block
      namePattern: "*"
      blockCleanerCommand: ["/scripts/shred.sh", "2"]
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: static-disks
provisioner: kubernetes.io/no-provisioner
volumeBindingMode: WaitForFirstConsumer
reclaimPolicy: Delete
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: static-raw
provisioner: kubernetes.io/no-provisioner
volumeBindingMode: WaitForFirstConsumer
reclaimPolicy: Delete
