//! The scheduler's rules that the node checks again: node affinity, host ports and taints.

use keelet_model::{ContainerPort, ContainerType, NodeFacts, Pod, TaintEffect};

use super::inputs::AdmittedPod;

/// The name of the scheduler's rule that the pod breaks, why, and whether the Node's labels or taints decide it.
pub fn failed_predicate(
    pod: &Pod,
    node: &NodeFacts,
    others: &[&AdmittedPod],
) -> Option<(&'static str, &'static str, bool)> {
    let evicting = || node.taints.iter().filter(|taint| taint.effect == TaintEffect::NoExecute);
    if !pod.matches_node(&node.name, &node.labels) {
        Some(("NodeAffinity", "node(s) didn't match Pod's node affinity/selector", true))
    } else if others.iter().any(|other| have_host_port_conflict(pod, &other.pod)) {
        Some(("NodePorts", "node(s) didn't have free ports for the requested pod ports", false))
    } else if !pod.is_static() && !evicting().all(|taint| pod.tolerates(taint)) {
        Some(("TaintToleration", "node(s) had taints that the pod didn't tolerate", true))
    } else {
        None
    }
}

pub fn have_host_port_conflict(a: &Pod, b: &Pod) -> bool {
    fn host_ports(pod: &Pod) -> impl Iterator<Item = &ContainerPort> {
        let long_running =
            pod.containers().filter(|(role, _)| matches!(role, ContainerType::Main | ContainerType::Sidecar));
        long_running.flat_map(|(_, container)| &container.ports).filter(|port| port.host_port > 0)
    }
    let is_any = |port: &ContainerPort| ["", "0.0.0.0"].contains(&port.host_ip.as_str());
    let conflict = |x: &ContainerPort, y: &ContainerPort| {
        (x.host_port, x.protocol) == (y.host_port, y.protocol) && (is_any(x) || is_any(y) || x.host_ip == y.host_ip)
    };
    host_ports(a).any(|x| host_ports(b).any(|y| conflict(x, y)))
}
