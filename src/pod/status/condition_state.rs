//! The state of one pod condition, before it gets its type and its transition time.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{PodCondition, PodStatus};

/// The status, the reason and the message of a condition.
#[derive(Clone, Default)]
pub struct ConditionState {
    pub is_true: bool,
    pub reason: &'static str,
    pub message: String,
    /// When the state came about, if the runtime tells. Otherwise the transition time is now.
    pub since: Option<Timestamp>,
}

impl ConditionState {
    pub fn new(is_true: bool) -> Self {
        Self { is_true, ..Self::default() }
    }

    pub fn with_reason(is_true: bool, reason: &'static str, message: impl Into<String>) -> Self {
        Self { is_true, reason, message: message.into(), since: None }
    }
}

pub fn find_condition<'a>(status: &'a PodStatus, kind: &str) -> Option<&'a PodCondition> {
    status.conditions.iter().flatten().find(|condition| condition.type_ == kind)
}
