//! Decides whether a pod may run on this node. It does no I/O: the pod manager supplies the inputs and acts on the
//! result.

mod inputs;
mod node_conditions;
mod predicates;
mod preemption;
pub mod resize;
mod resource_fit;
mod sysctls;
mod unsupported_features;

use keelet_config::Config;
use keelet_host::machine::Machine;
use keelet_model::{NodeFacts, Pod, is_extended_resource};

pub use self::inputs::{AdmittedPod, NodeInfo};
use self::predicates::{failed_predicate, have_host_port_conflict};
use self::resource_fit::insufficient_resources;
use super::Failure;
use crate::runtime;

/// Whether a pod is admitted, and on what terms.
#[derive(Debug, PartialEq)]
pub enum AdmitResult {
    /// The pod may start once the pods with the UIDs in `after` have stopped. Those in `preempt` have to be stopped for
    /// it.
    Admit { after: Vec<String>, preempt: Vec<String> },
    Reject {
        failure: Failure,
        /// Set if the cause is in the Node's labels, taints or extended resources, which may be out of date.
        depends_on_node_object: bool,
    },
}

/// Runs all admission checks for a new pod, next to the pods that are admitted already.
pub fn admit(pod: &Pod, node: &NodeInfo, admitted: &[AdmittedPod]) -> AdmitResult {
    let reject = |failure, depends_on_node_object| AdmitResult::Reject { failure, depends_on_node_object };
    if let Some(failure) = node_conditions::rejection(pod, node.facts)
        .or_else(|| permanent_rejection(pod, node.config, node.machine, node.runtime))
    {
        return reject(failure, false);
    }
    let (terminating, active): (Vec<&AdmittedPod>, Vec<&AdmittedPod>) =
        admitted.iter().partition(|other| other.is_terminating);
    let insufficient = insufficient_resources(pod, node.facts, &active);
    if let Some(entry) = insufficient.first().filter(|_| !pod.is_critical()) {
        return reject(entry.failure(), is_extended_resource(&entry.resource));
    }
    if let Some((name, problem, depends_on_node_object)) = failed_predicate(pod, node.facts, &active) {
        return reject(Failure::new(name, format!("Predicate {name} failed: {problem}")), depends_on_node_object);
    }
    let Some(victims) = preemption::victims(pod, &insufficient, &active) else {
        let lacking: Vec<String> =
            insufficient.iter().map(|entry| format!("{} of {}", entry.missing(), entry.resource)).collect();
        let message =
            format!("preemption cannot free enough for this critical pod, which lacks {}", lacking.join(" and "));
        return reject(Failure::new("UnexpectedAdmissionError", message), false);
    };

    let needs_their_resources =
        !insufficient_resources(pod, node.facts, &admitted.iter().collect::<Vec<_>>()).is_empty();
    let has_same_name =
        |other: &AdmittedPod| pod.is_static() && other.pod.is_static() && other.pod.full_name() == pod.full_name();
    let conflicting =
        terminating.into_iter().filter(|other| needs_their_resources || have_host_port_conflict(pod, &other.pod));
    let after = conflicting.chain(admitted.iter().filter(|other| has_same_name(other))).chain(victims.iter().copied());
    let uid = |other: &AdmittedPod| other.pod.meta.uid.clone();
    AdmitResult::Admit { after: after.map(uid).collect(), preempt: victims.iter().copied().map(uid).collect() }
}

/// Why this node would reject a pod, whatever its load and its labels.
pub fn permanent_rejection(
    pod: &Pod,
    config: &Config,
    machine: &Machine,
    runtime: &runtime::Health,
) -> Option<Failure> {
    let node = NodeInfo { facts: &NodeFacts::default(), config, machine, runtime };
    sysctls::rejection(pod, &node).or_else(|| unsupported_features::rejection(pod, &node))
}

#[cfg(test)]
mod tests;
