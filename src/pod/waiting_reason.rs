//! Why a container or a sandbox is not starting.

use crate::images;

pub const CONFIG_ERROR: &str = "CreateContainerConfigError";
pub const CRASH_LOOP_BACK_OFF: &str = "CrashLoopBackOff";

/// For a container, this is the `waiting` state in its status.
#[derive(Clone, Debug, PartialEq)]
pub struct WaitingReason {
    pub reason: &'static str,
    pub message: String,
}

impl WaitingReason {
    /// Each of the kubelet's reasons for an image that cannot be had has that word in it.
    pub fn is_about_image(&self) -> bool {
        self.reason.contains("Image")
    }

    pub fn new(reason: &'static str, message: impl ToString) -> Self {
        Self { reason, message: message.to_string() }
    }
}

impl From<images::ImageError> for WaitingReason {
    fn from(error: images::ImageError) -> Self {
        Self::new(error.reason(), error)
    }
}
