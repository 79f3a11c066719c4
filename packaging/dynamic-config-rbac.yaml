# Lets every node read the ConfigMaps of dynamic configuration. Keep no secret in this namespace's ConfigMaps.
apiVersion: v1
kind: Namespace
metadata:
  name: keelet-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: keelet-config-reader
  namespace: keelet-system
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: keelet-config-reader
  namespace: keelet-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: keelet-config-reader
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: system:nodes
