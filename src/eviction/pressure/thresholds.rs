//! Which eviction thresholds are met, and since when. Pure.

use std::collections::BTreeMap;
use std::time::Duration;

use keelet_config::{KubeletConfig, Signal};
use keelet_host::machine::Supply;
use keelet_model::{Amounts, MEMORY};
use tokio::time::Instant;

use super::Pressure;

pub type Supplies = BTreeMap<Signal, Supply>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Resource {
    Memory,
    Disk,
    Pids,
}

/// A threshold beside its signal's present value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shortage {
    pub signal: Signal,
    pub is_hard: bool,
    pub threshold: i64,
    pub available: i64,
    /// Once met, a threshold stays so until this much more is free.
    minimum_reclaim: i64,
    grace: Duration,
}

impl Shortage {
    pub fn resource(&self) -> Resource {
        match self.signal {
            Signal::Memory | Signal::AllocatableMemory => Resource::Memory,
            Signal::Pids => Resource::Pids,
            _ => Resource::Disk,
        }
    }
}

/// Every threshold of `config` whose signal was measured, whether or not it is met.
fn compare(config: &KubeletConfig, supplies: &Supplies) -> Vec<Shortage> {
    let reserved = Amounts::of(&config.kube_reserved).get(MEMORY) + Amounts::of(&config.system_reserved).get(MEMORY);
    let mut all = Vec::new();
    // Some filesystems have no fixed number of inodes, and report none.
    for (&signal, supply) in supplies.iter().filter(|(_, supply)| supply.capacity > 0) {
        let withheld = if signal == Signal::AllocatableMemory { reserved } else { 0 };
        let available = supply.available - withheld;
        let capacity = supply.capacity - withheld;
        // Where pods are held to what is allocatable, the node's threshold is theirs too.
        let is_enforced = signal == Signal::AllocatableMemory && config.enforces("pods");
        let named = if is_enforced { Signal::Memory } else { signal };
        let minimum_reclaim = config.eviction_minimum_reclaim.get(&named).map_or(0, |amount| amount.of(capacity));
        let hard = config.eviction_hard.get(&named).map(|hard| hard.of(capacity)).or(is_enforced.then_some(0));
        let soft = config.eviction_soft.get(&signal).zip(config.eviction_soft_grace_period.get(&signal));
        let soft = soft.map(|(soft, grace)| (false, soft.of(capacity), grace.0));
        for (is_hard, threshold, grace) in hard.map(|hard| (true, hard, Duration::ZERO)).into_iter().chain(soft) {
            all.push(Shortage { signal, is_hard, threshold, available, minimum_reclaim, grace });
        }
    }
    all
}

pub fn met(config: &KubeletConfig, supplies: &Supplies) -> Vec<Shortage> {
    compare(config, supplies).into_iter().filter(|one| one.available < one.threshold).collect()
}

/// How much more memory can be used before the next threshold is met.
pub fn memory_headroom(config: &KubeletConfig, supplies: &Supplies) -> Option<i64> {
    let of_memory = compare(config, supplies).into_iter().filter(|one| one.resource() == Resource::Memory);
    of_memory.map(|one| one.available - one.threshold).min()
}

#[derive(Default)]
pub struct History {
    /// By signal, and whether the threshold is hard.
    met_since: BTreeMap<(Signal, bool), Instant>,
    last_short: BTreeMap<Resource, Instant>,
}

impl History {
    /// The pressure outlasts its cause by the transition period, so that it does not flap.
    /// The shortages are those whose grace period is over, the hard ones first.
    pub fn judge(&mut self, config: &KubeletConfig, supplies: &Supplies, now: Instant) -> (Pressure, Vec<Shortage>) {
        self.last_short.retain(|_, last| now.duration_since(*last) < config.eviction_pressure_transition_period.0);
        let before = std::mem::take(&mut self.met_since);
        let mut due = Vec::new();
        for one in compare(config, supplies) {
            let since = before.get(&(one.signal, one.is_hard)).copied();
            if one.available < one.threshold.saturating_add(since.map_or(0, |_| one.minimum_reclaim)) {
                let since = since.unwrap_or(now);
                self.met_since.insert((one.signal, one.is_hard), since);
                self.last_short.insert(one.resource(), now);
                due.extend((now.duration_since(since) >= one.grace).then_some(one));
            }
        }
        due.sort_by_key(|one| !one.is_hard);
        let [memory, disk, pids] =
            [Resource::Memory, Resource::Disk, Resource::Pids].map(|one| self.last_short.contains_key(&one));
        (Pressure { memory, disk, pids, ..Pressure::default() }, due)
    }

    /// The first whose resource is under no pressure as it is.
    pub fn news_among(&self, shortages: &[Shortage]) -> Option<Signal> {
        shortages.iter().find(|one| !self.last_short.contains_key(&one.resource())).map(|one| one.signal)
    }
}

#[cfg(test)]
mod tests {
    use keelet_config::Config;

    use super::*;

    /// Judges one reading after another: its second, its signal, and what is available of 1000.
    fn judged(flags: &str, readings: &[(u64, Signal, i64)]) -> Vec<String> {
        let config = Config::sample(flags).kubelet;
        let start = Instant::now();
        let mut history = History::default();
        let judge = |&(second, signal, available): &(u64, Signal, i64)| {
            let supplies = [(signal, Supply { available, capacity: 1000 })].into();
            let (pressure, due) = history.judge(&config, &supplies, start + Duration::from_secs(second));
            let words = [(pressure.memory, "memory"), (pressure.disk, "disk"), (pressure.pids, "pids")];
            let due = due.iter().map(|one| (true, if one.is_hard { "hard" } else { "soft" }));
            words.into_iter().chain(due).filter(|(holds, _)| *holds).map(|(_, word)| word).collect::<Vec<_>>().join(" ")
        };
        readings.iter().map(judge).collect()
    }

    #[test]
    fn a_hard_threshold_holds_until_the_minimum_is_reclaimed_and_its_pressure_lingers() {
        let flags = "--eviction-hard=nodefs.available<10% --eviction-minimum-reclaim=nodefs.available=50";
        let readings = [(0, 100), (10, 99), (20, 149), (30, 150), (40, 120), (319, 120), (320, 120)];
        let found = judged(flags, &readings.map(|(second, free)| (second, Signal::NodeFsBytes, free)));
        assert_eq!(found, ["", "disk hard", "disk hard", "disk", "disk", "disk", ""]);
    }

    #[test]
    fn a_soft_threshold_has_to_be_met_for_its_whole_grace_period() {
        let flags = "--eviction-hard=pid.available<5 --eviction-soft=pid.available<7 --eviction-soft-grace-period=pid.available=1m";
        let readings = [(0, 6), (50, 7), (60, 6), (119, 6), (120, 6), (121, 4)];
        let found = judged(flags, &readings.map(|(second, free)| (second, Signal::Pids, free)));
        assert_eq!(found, ["pids", "pids", "pids", "pids", "pids soft", "pids hard soft"]);
    }

    #[test]
    fn pods_are_short_of_what_the_reservations_leave() {
        let flags = "--eviction-hard=memory.available<100 --kube-reserved=memory=300";
        let found = judged(
            flags,
            &[(0, Signal::Memory, 399), (1, Signal::AllocatableMemory, 400), (2, Signal::AllocatableMemory, 399)],
        );
        assert_eq!(found, ["", "", "memory hard"]);
    }
}
