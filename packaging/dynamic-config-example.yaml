# Assign it with: kubectl label node NODE keelet.io/config=example
apiVersion: v1
kind: ConfigMap
metadata:
  name: example
  namespace: keelet-system
data:
  # Laid over the node's own files, so it needs only what is to change.
  kubelet: |
    apiVersion: kubelet.config.k8s.io/v1beta1
    kind: KubeletConfiguration
    maxPods: 150
    evictionHard:
      memory.available: 200Mi
  # Optional, for nodes with --proxy-config.
  proxy: |
    apiVersion: kubeproxy.config.k8s.io/v1alpha1
    kind: KubeProxyConfiguration
    iptables:
      syncPeriod: 1m
