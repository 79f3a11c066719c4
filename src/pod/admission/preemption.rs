//! Chooses the pods that are preempted to make room for a critical pod.

use keelet_model::{CPU, MEMORY, Pod, QosClass};

use super::inputs::AdmittedPod;
use super::resource_fit::InsufficientResource;

/// Returns as few pods as will do, and none of a higher QoS class where lower ones suffice. Returns `None` if
/// preemption cannot free enough.
pub fn victims<'a>(
    pod: &Pod,
    insufficient: &[InsufficientResource],
    admitted: &[&'a AdmittedPod<'a>],
) -> Option<Vec<&'a AdmittedPod<'a>>> {
    let is_preemptable = |other: &&AdmittedPod| {
        !other.pod.is_critical() || (!other.pod.is_static() && other.pod.spec.priority < pod.spec.priority)
    };
    let candidates: Vec<&AdmittedPod> =
        admitted.iter().copied().filter(|other| !insufficient.is_empty() && is_preemptable(other)).collect();
    let mut chosen = Vec::new();
    for class in [QosClass::Guaranteed, QosClass::Burstable, QosClass::BestEffort] {
        let lower: Vec<&AdmittedPod> = candidates.iter().copied().filter(|other| other.pod.qos() < class).collect();
        let mut pool: Vec<&AdmittedPod> = candidates.iter().copied().filter(|other| other.pod.qos() == class).collect();
        loop {
            let lacking = still_lacking(insufficient, &[&chosen[..], &lower].concat());
            if lacking.is_empty() {
                break;
            }
            let rank =
                |other: &AdmittedPod| (distance(&lacking, other), other.request_of(MEMORY), other.request_of(CPU));
            let best = (0..pool.len()).min_by_key(|index| rank(pool[*index]))?;
            chosen.push(pool.swap_remove(best));
        }
    }
    Some(chosen)
}

fn still_lacking<'s>(insufficient: &'s [InsufficientResource], gone: &[&AdmittedPod]) -> Vec<(&'s str, i64)> {
    let rest = |entry: &InsufficientResource| {
        gone.iter().fold(entry.missing(), |rest, one| rest.saturating_sub(one.request_of(&entry.resource)))
    };
    insufficient.iter().map(|entry| (entry.resource.as_str(), rest(entry))).filter(|(_, rest)| *rest > 0).collect()
}

/// How far a pod is from covering what is lacking: the summed squares of the uncovered shares, in millionths.
fn distance(lacking: &[(&str, i64)], pod: &AdmittedPod) -> i64 {
    let uncovered =
        |(resource, amount): &(&str, i64)| (amount - pod.request_of(resource)).max(0) as f64 / *amount as f64;
    (lacking.iter().map(|one| uncovered(one).powi(2)).sum::<f64>() * 1e6) as i64
}
