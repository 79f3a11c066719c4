//! The sources of a container's environment variables.

use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::{KeySelector, LocalObjectReference, ObjectFieldSelector, ResourceFieldSelector};

/// An entry of a container's `env`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EnvVar {
    pub name: String,
    pub value: String,
    pub value_from: Option<Box<EnvVarSource>>,
}

/// The `valueFrom` of a variable.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub enum EnvVarSource {
    #[serde(rename = "fieldRef")]
    Field(ObjectFieldSelector),
    #[serde(rename = "resourceFieldRef")]
    Resource(ResourceFieldSelector),
    #[serde(rename = "configMapKeyRef")]
    ConfigMapKey(KeySelector),
    #[serde(rename = "secretKeyRef")]
    SecretKey(KeySelector),
    /// keelet does not support this source. It is read so that admission can reject the pod.
    #[serde(rename = "fileKeyRef")]
    FileKey(IgnoredAny),
}

/// An entry of `envFrom`, which turns each key of a ConfigMap or a Secret into a variable.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EnvFromSource {
    pub prefix: String,
    pub config_map_ref: Option<LocalObjectReference>,
    pub secret_ref: Option<LocalObjectReference>,
}
