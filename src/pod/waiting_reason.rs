//! Why a container or a sandbox is not starting.

use crate::images;

pub const CONFIG_ERROR: &str = "CreateContainerConfigError";

/// For a container, this is the `waiting` state in its status.
#[derive(Clone, Debug, PartialEq)]
pub struct WaitingReason {
    pub reason: &'static str,
    pub message: String,
}

impl WaitingReason {
    pub fn new(reason: &'static str, message: impl ToString) -> Self {
        Self { reason, message: message.to_string() }
    }
}

impl From<images::ImageError> for WaitingReason {
    fn from(error: images::ImageError) -> Self {
        Self::new(error.reason(), error)
    }
}
