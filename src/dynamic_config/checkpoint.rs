//! One version of a ConfigMap.

use std::fmt;

use keelet_config::Config;
use keelet_config::flags::Flags;
use serde::{Deserialize, Serialize};

pub const NAMESPACE: &str = "keelet-system";

/// All but the name are empty for a ConfigMap that could not be read.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Reference {
    pub name: String,
    pub uid: String,
    pub resource_version: String,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Checkpoint {
    pub source: Reference,
    pub kubelet: String,
    pub proxy: Option<String>,
}

impl Checkpoint {
    pub fn load(&self, flags: &Flags) -> Result<Config, keelet_config::Error> {
        Config::with_overlay(flags, &self.source.to_string(), &self.kubelet, self.proxy.as_deref())
    }

    /// A change of only the labels or annotations is no new assignment.
    pub fn is_same(&self, other: &Self) -> bool {
        (&self.source.uid, &self.kubelet, &self.proxy) == (&other.source.uid, &other.kubelet, &other.proxy)
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "ConfigMap {NAMESPACE}/{}", self.name)?;
        if self.resource_version.is_empty() { Ok(()) } else { write!(out, " (version {})", self.resource_version) }
    }
}

/// What to call a configuration in events and logs.
pub fn title(checkpoint: Option<&Checkpoint>) -> String {
    checkpoint.map_or_else(|| "the local configuration".into(), |checkpoint| checkpoint.source.to_string())
}
