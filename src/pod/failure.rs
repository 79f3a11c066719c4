//! Why the node ends a pod of its own accord, or never starts it.

use std::time::Duration;

/// The reason and the message go into the status of the Failed pod.
#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    pub reason: String,
    pub message: String,
    /// Set if the pod is not to blame. Jobs read it from the condition `DisruptionTarget`.
    pub disruption: Option<String>,
    /// A grace period that is shorter than the pod's own.
    pub grace: Option<Duration>,
    /// Whether its containers and logs go at once, and not only with its object.
    pub discards: bool,
}

impl Failure {
    pub fn new(reason: impl Into<String>, message: impl Into<String>) -> Self {
        Self { reason: reason.into(), message: message.into(), disruption: None, grace: None, discards: false }
    }
}
