//! Which pod goes first.

use std::cmp::Reverse;

use keelet_config::Signal;

use crate::pod::PodSnapshot;

pub struct Candidate {
    pub listing: PodSnapshot,
    pub used: i64,
    pub requested: i64,
}

impl Candidate {
    pub fn new(listing: PodSnapshot, resource: &str, used: i64) -> Self {
        Self { requested: listing.pod.requests().get(resource), listing, used }
    }
}

/// A pod that takes none of the resource is spared, since nothing would be won.
pub fn first(candidates: Vec<Candidate>, signal: Signal) -> Option<Candidate> {
    let useful = candidates
        .into_iter()
        .filter(|one| one.used > 0 || matches!(signal, Signal::Memory | Signal::AllocatableMemory));
    useful.min_by_key(|one| rank(one.used, one.requested, one.listing.pod.spec.priority))
}

/// Pods above their request, then those of lower priority, then those furthest above. The class of service is no key.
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
