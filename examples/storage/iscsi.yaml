# A LUN behind two portals, with CHAP for discovery and for the session.
apiVersion: v1
kind: Secret
metadata:
  name: chap
type: kubernetes.io/iscsi-chap
stringData:
  discovery.sendtargets.auth.username: finder
  discovery.sendtargets.auth.password: finder-password
  node.session.auth.username: user
  node.session.auth.password: user-password
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: iscsi-example
spec:
  accessModes: [ReadWriteOnce]
  capacity: {storage: 32Mi}
  iscsi:
    targetPortal: 192.0.2.1
    portals: ["192.0.2.2:3260"]
    iqn: iqn.2025-01.com.example:disks
    lun: 1
    chapAuthDiscovery: true
    chapAuthSession: true
    secretRef: {name: chap, namespace: default}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: iscsi
spec:
  accessModes: [ReadWriteOnce]
  storageClassName: ""
  volumeName: iscsi-example
  resources: {requests: {storage: 32Mi}}
---
apiVersion: v1
kind: Pod
metadata:
  name: iscsi
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: busybox
      command: [sh, -c, "echo hello >>/data/log && cat /data/log"]
      volumeMounts: [{name: data, mountPath: /data}]
  volumes:
    - name: data
      persistentVolumeClaim: {claimName: iscsi}
