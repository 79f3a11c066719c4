//! Which pods make room for a critical one.

use keelet_model::{CPU, MEMORY, Pod, QosClass};

use super::{Resident, Shortage};

/// As few as will do, and none of a higher class of service where lower ones suffice. `None` if nothing does.
pub fn victims<'a>(pod: &Pod, shortages: &[Shortage], residents: &[&'a Resident<'a>]) -> Option<Vec<&'a Resident<'a>>> {
    let may_go = |other: &&Resident| {
        !other.pod.is_critical() || (!other.pod.is_static() && other.pod.spec.priority < pod.spec.priority)
    };
    let candidates: Vec<&Resident> =
        residents.iter().copied().filter(|other| !shortages.is_empty() && may_go(other)).collect();
    let mut chosen = Vec::new();
    for class in [QosClass::Guaranteed, QosClass::Burstable, QosClass::BestEffort] {
        let lower: Vec<&Resident> = candidates.iter().copied().filter(|other| other.pod.qos() < class).collect();
        let mut pool: Vec<&Resident> = candidates.iter().copied().filter(|other| other.pod.qos() == class).collect();
        loop {
            let lacking = still_lacking(shortages, &[&chosen[..], &lower].concat());
            if lacking.is_empty() {
                break;
            }
            let rank = |other: &Resident| (distance(&lacking, other), other.takes(MEMORY), other.takes(CPU));
            let best = (0..pool.len()).min_by_key(|index| rank(pool[*index]))?;
            chosen.push(pool.swap_remove(best));
        }
    }
    Some(chosen)
}

fn still_lacking<'s>(shortages: &'s [Shortage], gone: &[&Resident]) -> Vec<(&'s str, i64)> {
    let rest = |shortage: &Shortage| {
        gone.iter().fold(shortage.missing(), |rest, one| rest.saturating_sub(one.takes(&shortage.resource)))
    };
    shortages
        .iter()
        .map(|shortage| (shortage.resource.as_str(), rest(shortage)))
        .filter(|(_, rest)| *rest > 0)
        .collect()
}

/// How far a pod is from covering what is lacking: the summed squares of the uncovered shares, in millionths.
fn distance(lacking: &[(&str, i64)], pod: &Resident) -> i64 {
    let uncovered = |(resource, amount): &(&str, i64)| (amount - pod.takes(resource)).max(0) as f64 / *amount as f64;
    (lacking.iter().map(|one| uncovered(one).powi(2)).sum::<f64>() * 1e6) as i64
}
