apiVersion: v1
kind: PersistentVolume
metadata:
  name: nfs-example
spec:
  accessModes: [ReadWriteOnce]
  capacity: {storage: 32Mi}
  mountOptions: [vers=4.2]
  nfs: {server: 192.0.2.1, path: /exports/example}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: nfs
spec:
  accessModes: [ReadWriteOnce]
  storageClassName: ""
  volumeName: nfs-example
  resources: {requests: {storage: 32Mi}}
---
apiVersion: v1
kind: Pod
metadata:
  name: nfs
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: busybox
      command: [sh, -c, "echo hello >>/data/log && cat /data/log"]
      volumeMounts: [{name: data, mountPath: /data}]
  volumes:
    - name: data
      persistentVolumeClaim: {claimName: nfs}
