# The least that each command of `kubectl keelet` needs. Nothing is bound to these roles; bind those that a person needs.
#
# status, explain, logs and config diff. The API server knows no narrower right than nodes/proxy to reach a node through
# it, and with that right one can also run commands in any pod. So give it only to those who may do that.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keelet-view
rules:
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [nodes/proxy, services]
    verbs: [get]
---
# config rollout and config undo.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keelet-configure
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch, patch]
---
# config diff and config rollout. dynamic-config-rbac.yaml makes this namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: keelet-configure
  namespace: keelet-system
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get]
---
# doctor and switch.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keelet-switch
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
---
# doctor and switch, too. Their pods are privileged, so this is root on every node.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: keelet-switch
  namespace: kube-system
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, delete]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
