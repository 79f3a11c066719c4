# Needs flex-driver, installed as /usr/libexec/kubernetes/kubelet-plugins/volume/exec/example~bind/bind.
apiVersion: v1
kind: Pod
metadata:
  name: flex
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: busybox
      command: [sh, -c, "echo hello >>/data/log && cat /data/log"]
      volumeMounts: [{name: data, mountPath: /data}]
  volumes:
    - name: data
      flexVolume:
        driver: example/bind
        options: {share: hello}
