//! Whether a pod may run here. Pure: the manager brings the facts and carries out the verdict.

mod preemption;
pub mod resize;
mod support;
mod sysctls;

use std::sync::Arc;

use keelet_config::KubeletConfig;
use keelet_host::machine::Machine;
use keelet_model::{
    Amounts, CPU, MEMORY, NodeFacts, PODS, Pod, Port, QosClass, Role, Taint, TaintEffect, is_extended_resource,
};

use super::Failure;
use crate::runtime;

pub struct Node<'a> {
    pub facts: &'a NodeFacts,
    pub config: &'a KubeletConfig,
    pub machine: &'a Machine,
    pub runtime: &'a runtime::Health,
}

/// A pod that holds resources.
pub struct Resident<'a> {
    pub pod: Arc<Pod>,
    pub requests: &'a Amounts,
    /// It is being stopped, and the scheduler no longer counts it.
    pub is_leaving: bool,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    /// It may start once the pods in `after` have stopped. Those in `preempt` have to be told so.
    Admit {
        after: Vec<String>,
        preempt: Vec<String>,
    },
    Refuse {
        failure: Failure,
        rests_on_node: bool,
    },
}

pub fn judge(pod: &Pod, node: &Node, residents: &[Resident]) -> Verdict {
    let refuse = |failure, rests_on_node| Verdict::Refuse { failure, rests_on_node };
    if let Some(failure) =
        strain(pod, node.facts).or_else(|| lasting_objection(pod, node.config, node.machine, node.runtime))
    {
        return refuse(failure, false);
    }
    let (leaving, staying): (Vec<&Resident>, Vec<&Resident>) =
        residents.iter().partition(|resident| resident.is_leaving);
    let shortages = shortages(pod, node.facts, &staying);
    if let Some(shortage) = shortages.first().filter(|_| !pod.is_critical()) {
        return refuse(shortage.failure(), is_extended_resource(&shortage.resource));
    }
    if let Some((name, problem, rests_on_node)) = failed_predicate(pod, node.facts, &staying) {
        return refuse(Failure::new(name, format!("Predicate {name} failed: {problem}")), rests_on_node);
    }
    let Some(victims) = preemption::victims(pod, &shortages, &staying) else {
        let lacking: Vec<String> =
            shortages.iter().map(|one| format!("{} of {}", one.missing(), one.resource)).collect();
        let message =
            format!("preemption cannot free enough for this critical pod, which lacks {}", lacking.join(" and "));
        return refuse(Failure::new("UnexpectedAdmissionError", message), false);
    };

    let is_crowded = !self::shortages(pod, node.facts, &residents.iter().collect::<Vec<_>>()).is_empty();
    let is_namesake =
        |other: &Resident| pod.is_static() && other.pod.is_static() && other.pod.full_name() == pod.full_name();
    let in_the_way = leaving.into_iter().filter(|other| is_crowded || share_a_port(pod, &other.pod));
    let after = in_the_way.chain(residents.iter().filter(|other| is_namesake(other))).chain(victims.iter().copied());
    let uid = |resident: &Resident| resident.pod.meta.uid.clone();
    Verdict::Admit { after: after.map(uid).collect(), preempt: victims.iter().copied().map(uid).collect() }
}

/// Why this node would refuse a pod, whatever its load and its labels.
pub fn lasting_objection(
    pod: &Pod,
    config: &KubeletConfig,
    machine: &Machine,
    runtime: &runtime::Health,
) -> Option<Failure> {
    let node = Node { facts: &NodeFacts::default(), config, machine, runtime };
    sysctls::objection(pod, &node).or_else(|| support::objection(pod, &node))
}

/// A node that is going down takes no pod, and one under pressure only those that it would not evict next.
fn strain(pod: &Pod, node: &NodeFacts) -> Option<Failure> {
    let taint = Taint {
        key: "node.kubernetes.io/memory-pressure".into(),
        value: String::new(),
        effect: TaintEffect::NoSchedule,
    };
    match node.pressures[..] {
        _ if node.is_shutting_down => Some(Failure::new("NodeShutdown", "the node is shutting down.")),
        [] => None,
        _ if pod.is_critical() => None,
        ["MemoryPressure"] if pod.qos() != QosClass::BestEffort || pod.tolerates(&taint) => None,
        _ => Some(Failure::new("Evicted", format!("The node had condition: [{}]. ", node.pressures.join(" ")))),
    }
}

/// The name of the scheduler's rule that the pod breaks, why, and whether the Node's labels or taints decide it.
fn failed_predicate(pod: &Pod, node: &NodeFacts, others: &[&Resident]) -> Option<(&'static str, &'static str, bool)> {
    let evicting = || node.taints.iter().filter(|taint| taint.effect == TaintEffect::NoExecute);
    if !pod.selects(&node.name, &node.labels) {
        Some(("NodeAffinity", "node(s) didn't match Pod's node affinity/selector", true))
    } else if others.iter().any(|other| share_a_port(pod, &other.pod)) {
        Some(("NodePorts", "node(s) didn't have free ports for the requested pod ports", false))
    } else if !pod.is_static() && !evicting().all(|taint| pod.tolerates(taint)) {
        Some(("TaintToleration", "node(s) had taints that the pod didn't tolerate", true))
    } else {
        None
    }
}

fn share_a_port(a: &Pod, b: &Pod) -> bool {
    fn host_ports(pod: &Pod) -> impl Iterator<Item = &Port> {
        let lasting = pod.containers().filter(|(role, _)| matches!(role, Role::Main | Role::Sidecar));
        lasting.flat_map(|(_, container)| &container.ports).filter(|port| port.host_port > 0)
    }
    let is_any = |port: &Port| ["", "0.0.0.0"].contains(&port.host_ip.as_str());
    let clash = |x: &Port, y: &Port| {
        (x.host_port, x.protocol) == (y.host_port, y.protocol) && (is_any(x) || is_any(y) || x.host_ip == y.host_ip)
    };
    host_ports(a).any(|x| host_ports(b).any(|y| clash(x, y)))
}

struct Shortage {
    resource: String,
    requested: i64,
    used: i64,
    capacity: i64,
}

impl Shortage {
    fn missing(&self) -> i64 {
        self.requested.saturating_sub(self.capacity.saturating_sub(self.used))
    }

    fn failure(&self) -> Failure {
        let Self { resource, requested, used, capacity } = self;
        let message = format!(
            "Node didn't have enough resource: {resource}, requested: {requested}, used: {used}, capacity: {capacity}"
        );
        Failure::new(format!("OutOf{resource}"), message)
    }
}

impl Resident<'_> {
    fn takes(&self, resource: &str) -> i64 {
        if resource == PODS { 1 } else { self.requests.get(resource) }
    }
}

fn shortages(pod: &Pod, node: &NodeFacts, others: &[&Resident]) -> Vec<Shortage> {
    // An extended resource that the node does not list is a cluster's, which only the scheduler counts.
    let counts = |name: &str| !is_extended_resource(name) || node.allocatable.0.contains_key(name);
    let requests = pod.requests().0.into_iter().filter(|(name, amount)| *amount > 0 && counts(name));
    let balance = |(resource, requested): (String, i64)| Shortage {
        used: others.iter().fold(0, |sum: i64, other| sum.saturating_add(other.takes(&resource))),
        capacity: node.allocatable.get(&resource),
        resource,
        requested,
    };
    let mut found: Vec<Shortage> =
        requests.chain([(PODS.into(), 1)]).map(balance).filter(|one| one.missing() > 0).collect();
    found.sort_by_key(|one| [PODS, CPU, MEMORY].iter().position(|first| *first == one.resource).unwrap_or(usize::MAX));
    found
}

#[cfg(test)]
mod tests;
