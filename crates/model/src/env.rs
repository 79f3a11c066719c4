//! The sources of a container's environment variables.

use serde::Deserialize;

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
    #[serde(rename = "fileKeyRef")]
    FileKey(FileKeySelector),
}

/// Names a variable in a file that a container has written to an emptyDir.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct FileKeySelector {
    pub volume_name: String,
    pub path: String,
    pub key: String,
    pub optional: bool,
}

/// An entry of `envFrom`, which turns each key of a ConfigMap or a Secret into a variable.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EnvFromSource {
    pub prefix: String,
    pub config_map_ref: Option<LocalObjectReference>,
    pub secret_ref: Option<LocalObjectReference>,
}
