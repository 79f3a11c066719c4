//! The name and value pair that several API types share.

use serde::{Deserialize, Serialize};

/// An HTTP header, a sysctl or a DNS option.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct NameValue {
    pub name: String,
    pub value: String,
}
