# Needs the image: rbd create kube/example --size 32M --image-feature layering
apiVersion: v1
kind: Secret
metadata:
  name: ceph
type: kubernetes.io/rbd
stringData:
  key: CEPH_KEY # ceph auth get-key client.admin
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: rbd-example
spec:
  accessModes: [ReadWriteOnce]
  capacity: {storage: 32Mi}
  rbd:
    monitors: ["192.0.2.1:6789", "192.0.2.2:6789"]
    pool: kube
    image: example
    user: admin
    secretRef: {name: ceph}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: rbd
spec:
  accessModes: [ReadWriteOnce]
  storageClassName: ""
  volumeName: rbd-example
  resources: {requests: {storage: 32Mi}}
---
apiVersion: v1
kind: Pod
metadata:
  name: rbd
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: busybox
      command: [sh, -c, "echo hello >>/data/log && cat /data/log"]
      volumeMounts: [{name: data, mountPath: /data}]
  volumes:
    - name: data
      persistentVolumeClaim: {claimName: rbd}
