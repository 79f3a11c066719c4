# Needs the driver's node plugin. Most drivers bring their own CSIDriver, and make PersistentVolumes on demand.
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: disks.example.com
spec:
  attachRequired: false
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: csi-example
spec:
  accessModes: [ReadWriteOnce]
  capacity: {storage: 32Mi}
  csi: {driver: disks.example.com, volumeHandle: disk-1}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: csi
spec:
  accessModes: [ReadWriteOnce]
  storageClassName: ""
  volumeName: csi-example
  resources: {requests: {storage: 32Mi}}
---
apiVersion: v1
kind: Pod
metadata:
  name: csi
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: busybox
      command: [sh, -c, "echo hello >>/data/log && cat /data/log"]
      volumeMounts: [{name: data, mountPath: /data}]
  volumes:
    - name: data
      persistentVolumeClaim: {claimName: csi}
