//! What admission knows of the node and of the pods that it has admitted.

use std::sync::Arc;

use keelet_config::Config;
use keelet_host::machine::Machine;
use keelet_model::{NodeFacts, PODS, Pod, ResourceAmounts};

use crate::runtime;

/// The node as admission sees it.
pub struct NodeInfo<'a> {
    pub facts: &'a NodeFacts,
    pub config: &'a Config,
    pub machine: &'a Machine,
    pub runtime: &'a runtime::Health,
}

/// A pod that has been admitted, and holds resources until it has stopped.
pub struct AdmittedPod<'a> {
    pub pod: Arc<Pod>,
    pub requests: &'a ResourceAmounts,
    /// Set if the pod is being stopped, so that the scheduler no longer counts it.
    pub is_terminating: bool,
}

impl AdmittedPod<'_> {
    pub(super) fn request_of(&self, resource: &str) -> i64 {
        if resource == PODS { 1 } else { self.requests.get(resource) }
    }
}
