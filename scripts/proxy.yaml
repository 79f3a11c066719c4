# The proxier of the development cluster.
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
clusterCIDR: 10.244.0.0/16,fd44::/56
conntrack:
  # The table's size is the whole machine's, whatever the namespace.
  maxPerCore: 0
