# An ArangoLocalStorage, and the class that ArangoDB's operator makes for it.
apiVersion: storage.arangodb.com/v1alpha
kind: ArangoLocalStorage
metadata:
  name: graph-storage
spec:
  storageClass:
    name: arango-ssd
  localPath:
    - /mnt/arango-ssd
  privileged: true
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: arango-ssd
provisioner: storage.arangodb.com/localstorage
volumeBindingMode: WaitForFirstConsumer
reclaimPolicy: Retain
