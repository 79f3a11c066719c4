//! A Node's taints.

use serde::{Deserialize, Serialize};

/// Keeps pods off a node unless they tolerate it.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Taint {
    pub key: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub value: String,
    pub effect: TaintEffect,
}

/// Says what happens to a pod that does not tolerate a taint.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub enum TaintEffect {
    NoSchedule,
    PreferNoSchedule,
    NoExecute,
}

impl TaintEffect {
    pub fn name(self) -> &'static str {
        match self {
            Self::NoSchedule => "NoSchedule",
            Self::PreferNoSchedule => "PreferNoSchedule",
            Self::NoExecute => "NoExecute",
        }
    }
}
