//! Ranks pods for eviction under node pressure.

use std::cmp::Reverse;

use keelet_config::EvictionSignal;

use crate::pod::PodSnapshot;

/// A pod that may be evicted, with its usage and its request of the resource under pressure.
pub struct Candidate {
    pub snapshot: PodSnapshot,
    pub used: i64,
    pub requested: i64,
}

impl Candidate {
    pub fn new(snapshot: PodSnapshot, resource: &str, used: i64) -> Self {
        Self { requested: snapshot.pod.requests().get(resource), snapshot, used }
    }
}

/// Returns the pod to evict next. Except under memory pressure, a pod that uses none of the resource is spared, because
/// evicting it would free nothing.
pub fn choose_victim(candidates: Vec<Candidate>, signal: EvictionSignal) -> Option<Candidate> {
    let useful = candidates.into_iter().filter(|candidate| {
        candidate.used > 0 || matches!(signal, EvictionSignal::Memory | EvictionSignal::AllocatableMemory)
    });
    useful.min_by_key(|candidate| rank(candidate.used, candidate.requested, candidate.snapshot.pod.spec.priority))
}

/// Pods above their request come first, then those of lower priority, then those furthest above their request. The QoS
/// class plays no part.
fn rank(used: i64, requested: i64, priority: i32) -> impl Ord {
    (used <= requested, priority, Reverse(used.saturating_sub(requested)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn excess_comes_before_priority_and_priority_before_size() {
        let in_order = [(90, 10, 0), (500, 480, 0), (900, 0, 7), (100, 100, -5), (10, 100, -5), (999, 1000, 3)];
        assert!(in_order.is_sorted_by(|a, b| rank(a.0, a.1, a.2) < rank(b.0, b.1, b.2)));
    }
}
