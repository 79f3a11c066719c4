//! Whether a pod's requests fit into what the admitted pods leave of the node's allocatable resources.

use keelet_model::{CPU, MEMORY, NodeFacts, PODS, Pod, is_extended_resource};

use super::inputs::AdmittedPod;
use crate::pod::Failure;

/// A resource of which a pod requests more than is left.
pub struct InsufficientResource {
    pub resource: String,
    pub requested: i64,
    pub used: i64,
    pub capacity: i64,
}

impl InsufficientResource {
    pub fn missing(&self) -> i64 {
        self.requested.saturating_sub(self.capacity.saturating_sub(self.used))
    }

    pub fn failure(&self) -> Failure {
        let Self { resource, requested, used, capacity } = self;
        let message = format!(
            "Node didn't have enough resource: {resource}, requested: {requested}, used: {used}, capacity: {capacity}"
        );
        Failure::new(format!("OutOf{resource}"), message)
    }
}

/// Returns what the pod lacks next to `others`. Pods, CPU and memory come first, as the first entry names the
/// rejection.
pub fn insufficient_resources(pod: &Pod, node: &NodeFacts, others: &[&AdmittedPod]) -> Vec<InsufficientResource> {
    // An extended resource that the node does not list belongs to the cluster, and only the scheduler counts it. So it
    // does one that a ResourceClaim stands in for.
    let counts =
        |name: &str| (!is_extended_resource(name) || node.allocatable.0.contains_key(name)) && !pod.has_claim_for(name);
    let requests = pod.requests().0.into_iter().filter(|(name, amount)| *amount > 0 && counts(name));
    let usage_of = |(resource, requested): (String, i64)| InsufficientResource {
        used: others.iter().fold(0, |sum: i64, other| sum.saturating_add(other.request_of(&resource))),
        capacity: node.allocatable.get(&resource),
        resource,
        requested,
    };
    let mut found: Vec<InsufficientResource> =
        requests.chain([(PODS.into(), 1)]).map(usage_of).filter(|one| one.missing() > 0).collect();
    found.sort_by_key(|one| [PODS, CPU, MEMORY].iter().position(|first| *first == one.resource).unwrap_or(usize::MAX));
    found
}
