# The path is a directory, or a block device, which is formatted if it is blank.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: local-example
spec:
  accessModes: [ReadWriteOnce]
  capacity: {storage: 32Mi}
  local: {path: /mnt/example}
  nodeAffinity:
    required:
      nodeSelectorTerms:
        - matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [node-a]}]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: local
spec:
  accessModes: [ReadWriteOnce]
  storageClassName: ""
  volumeName: local-example
  resources: {requests: {storage: 32Mi}}
---
apiVersion: v1
kind: Pod
metadata:
  name: local
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: busybox
      command: [sh, -c, "echo hello >>/data/log && cat /data/log"]
      volumeMounts: [{name: data, mountPath: /data}]
  volumes:
    - name: data
      persistentVolumeClaim: {claimName: local}
