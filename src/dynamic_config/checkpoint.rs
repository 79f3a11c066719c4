//! A checkpoint: the local copy of one version of a ConfigMap.

use std::fmt;

use keelet_config::flags::Flags;
use keelet_config::{Config, Overlay};
use serde::{Deserialize, Serialize};

/// The only namespace whose ConfigMaps can be assigned to a node.
pub const NAMESPACE: &str = "keelet-system";

/// Identifies a version of a ConfigMap. For one that could not be read, only the name is set.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ConfigMapReference {
    pub name: String,
    pub uid: String,
    pub resource_version: String,
}

/// The ConfigMap's keys, as text. It is stored as JSON under their names.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Checkpoint {
    pub source: ConfigMapReference,
    pub kubelet: String,
    pub proxy: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub emulated_version: Option<String>,
}

impl Checkpoint {
    /// Lays the checkpoint over the local flags and files, and validates the result.
    pub fn load(&self, flags: &Flags) -> Result<Config, keelet_config::Error> {
        let overlay = Overlay {
            kubelet: &self.kubelet,
            proxy: self.proxy.as_deref(),
            emulated_version: self.emulated_version.as_deref(),
        };
        Config::with_overlay(flags, &self.source.to_string(), overlay)
    }

    /// Compares the UID and the content, so that a change of only labels or annotations is not a new assignment.
    pub fn is_same(&self, other: &Self) -> bool {
        (&self.source.uid, &self.kubelet, &self.proxy, &self.emulated_version)
            == (&other.source.uid, &other.kubelet, &other.proxy, &other.emulated_version)
    }
}

impl fmt::Display for ConfigMapReference {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "ConfigMap {NAMESPACE}/{}", self.name)?;
        if self.resource_version.is_empty() { Ok(()) } else { write!(out, " (version {})", self.resource_version) }
    }
}

/// Names a configuration in events and logs. `None` is the local configuration.
pub fn display_name(checkpoint: Option<&Checkpoint>) -> String {
    checkpoint.map_or_else(|| "the local configuration".into(), |checkpoint| checkpoint.source.to_string())
}
