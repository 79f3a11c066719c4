//! The identity of a client.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// An authenticated user, in the form that a TokenReview's status has.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct UserInfo {
    pub username: String,
    pub uid: String,
    pub groups: Vec<String>,
    pub extra: BTreeMap<String, Vec<String>>,
}

impl UserInfo {
    /// Adds `group`, unless the user is in it already.
    pub fn with_group(mut self, group: &str) -> Self {
        if !self.groups.iter().any(|known| known == group) {
            self.groups.push(group.into());
        }
        self
    }
}
