//! Rejects pods while the node is under pressure or shutting down.

use keelet_model::{NodeFacts, Pod, QosClass, Taint, TaintEffect};

use crate::pod::Failure;

/// A node that is shutting down admits no pod. One under pressure admits only those that it would not evict next.
pub fn rejection(pod: &Pod, node: &NodeFacts) -> Option<Failure> {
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
