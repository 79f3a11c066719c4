//! References to other objects, to their keys, and to a pod's own fields.

use serde::{Deserialize, Serialize};

use crate::Quantity;

/// Names an object in the pod's namespace.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct LocalObjectReference {
    pub name: String,
    pub optional: bool,
}

/// Names the Secret that holds a volume's credentials.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct SecretReference {
    pub name: String,
    /// An empty namespace means the pod's namespace.
    pub namespace: String,
}

/// Identifies an object by UID, in a `claimRef` or in an entry of `ownerReferences`.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct ObjectReference {
    pub uid: String,
    pub namespace: String,
    pub controller: bool,
}

/// Selects one key of a ConfigMap or a Secret.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct KeySelector {
    pub name: String,
    pub key: String,
    pub optional: bool,
}

/// Selects a field of the pod for the downward API.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ObjectFieldSelector {
    pub field_path: String,
}

/// Selects a container's request or limit for the downward API.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ResourceFieldSelector {
    pub(crate) container_name: String,
    pub(crate) resource: String,
    pub(crate) divisor: Option<Quantity>,
}
