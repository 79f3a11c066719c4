//! Decides which eviction thresholds are met, and since when. It does no I/O and reads no clock.

use std::collections::BTreeMap;
use std::time::Duration;

use keelet_config::{EvictionSignal, KubeletConfig};
use keelet_host::machine::Availability;
use keelet_model::{MEMORY, ResourceAmounts};
use tokio::time::Instant;

use super::conditions::Pressure;

/// The available amount and the capacity of each signal that could be measured.
pub type Observations = BTreeMap<EvictionSignal, Availability>;

/// What the node can be under pressure for. Each has one condition and one eviction loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Resource {
    Memory,
    Disk,
    Pids,
}

/// An eviction threshold, with the observed value of its signal.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Threshold {
    pub signal: EvictionSignal,
    pub is_hard: bool,
    /// The threshold is met while less than this is available.
    pub value: i64,
    pub available: i64,
    /// Once met, a threshold stays met until this much more than its value is available.
    minimum_reclaim: i64,
    grace_period: Duration,
}

impl Threshold {
    /// Returns how much more would have to be available for the threshold not to be met.
    fn shortfall(&self, was_met: bool) -> i64 {
        self.value.saturating_add(if was_met { self.minimum_reclaim } else { 0 }).saturating_sub(self.available)
    }

    pub fn resource(&self) -> Resource {
        match self.signal {
            EvictionSignal::Memory | EvictionSignal::AllocatableMemory => Resource::Memory,
            EvictionSignal::Pids => Resource::Pids,
            _ => Resource::Disk,
        }
    }
}

/// Returns every threshold of `config` whose signal was observed, whether or not it is met.
fn thresholds_of(config: &KubeletConfig, observations: &Observations) -> Vec<Threshold> {
    let reserved = ResourceAmounts::of(&config.kube_reserved).get(MEMORY)
        + ResourceAmounts::of(&config.system_reserved).get(MEMORY);
    let mut all = Vec::new();
    // Some filesystems have no fixed number of inodes, and report none.
    for (&signal, observation) in observations.iter().filter(|(_, observation)| observation.capacity > 0) {
        let unallocatable = if signal == EvictionSignal::AllocatableMemory { reserved } else { 0 };
        let available = observation.available - unallocatable;
        let capacity = observation.capacity - unallocatable;
        // If node allocatable is enforced, the hard threshold of `memory.available` also applies to all pods together.
        let is_enforced = signal == EvictionSignal::AllocatableMemory && config.enforces("pods");
        let configured_signal = if is_enforced { EvictionSignal::Memory } else { signal };
        let minimum_reclaim =
            config.eviction_minimum_reclaim.get(&configured_signal).map_or(0, |amount| amount.of(capacity));
        let hard =
            config.eviction_hard.get(&configured_signal).map(|hard| hard.of(capacity)).or(is_enforced.then_some(0));
        let soft = config.eviction_soft.get(&signal).zip(config.eviction_soft_grace_period.get(&signal));
        let soft = soft.map(|(soft, grace_period)| (false, soft.of(capacity), grace_period.0));
        for (is_hard, value, grace_period) in hard.map(|hard| (true, hard, Duration::ZERO)).into_iter().chain(soft) {
            all.push(Threshold { signal, is_hard, value, available, minimum_reclaim, grace_period });
        }
    }
    all
}

/// Returns the thresholds that are met now, regardless of grace periods and minimum reclaims.
pub fn met(config: &KubeletConfig, observations: &Observations) -> Vec<Threshold> {
    thresholds_of(config, observations).into_iter().filter(|threshold| threshold.available < threshold.value).collect()
}

/// Returns how much more memory can be used before the nearest threshold is met.
pub fn memory_headroom(config: &KubeletConfig, observations: &Observations) -> Option<i64> {
    let of_memory =
        thresholds_of(config, observations).into_iter().filter(|threshold| threshold.resource() == Resource::Memory);
    of_memory.map(|threshold| threshold.available - threshold.value).min()
}

/// Remembers what grace periods, minimum reclaims and the pressure transition period depend on.
#[derive(Default)]
pub struct ThresholdTracker {
    /// Keyed by signal, and by whether the threshold is hard.
    met_since: BTreeMap<(EvictionSignal, bool), Instant>,
    /// When each resource last met a threshold, if that was within the transition period.
    last_met: BTreeMap<Resource, Instant>,
}

impl ThresholdTracker {
    /// Returns the thresholds of memory that [`Self::update`] would find met, each with the bytes that it lacks.
    pub fn memory_shortfalls(&self, config: &KubeletConfig, observations: &Observations) -> Vec<(Threshold, i64)> {
        let of_memory =
            thresholds_of(config, observations).into_iter().filter(|one| one.resource() == Resource::Memory);
        let with_shortfall = |threshold: Threshold| {
            let was_met = self.met_since.contains_key(&(threshold.signal, threshold.is_hard));
            (threshold, threshold.shortfall(was_met))
        };
        of_memory.map(with_shortfall).filter(|(_, lacking)| *lacking > 0).collect()
    }

    /// Returns the pressure, and the met thresholds whose grace period is over, hard ones first. The pressure outlasts
    /// its cause by the transition period, so that the conditions do not flap.
    pub fn update(
        &mut self,
        config: &KubeletConfig,
        observations: &Observations,
        now: Instant,
    ) -> (Pressure, Vec<Threshold>) {
        self.last_met.retain(|_, last| now.duration_since(*last) < config.eviction_pressure_transition_period.0);
        let before = std::mem::take(&mut self.met_since);
        let mut due = Vec::new();
        for threshold in thresholds_of(config, observations) {
            let since = before.get(&(threshold.signal, threshold.is_hard)).copied();
            if threshold.shortfall(since.is_some()) > 0 {
                let since = since.unwrap_or(now);
                self.met_since.insert((threshold.signal, threshold.is_hard), since);
                self.last_met.insert(threshold.resource(), now);
                if now.duration_since(since) >= threshold.grace_period {
                    due.push(threshold);
                }
            }
        }
        due.sort_by_key(|threshold| !threshold.is_hard);
        let [memory, disk, pids] =
            [Resource::Memory, Resource::Disk, Resource::Pids].map(|resource| self.last_met.contains_key(&resource));
        (Pressure { memory, disk, pids, ..Pressure::default() }, due)
    }

    /// Returns the signal of the first of `thresholds` whose resource is not under pressure already.
    pub fn first_without_pressure(&self, thresholds: &[Threshold]) -> Option<EvictionSignal> {
        thresholds
            .iter()
            .find(|threshold| !self.last_met.contains_key(&threshold.resource()))
            .map(|threshold| threshold.signal)
    }
}

#[cfg(test)]
mod tests {
    use keelet_config::Config;

    use super::*;

    /// Feeds readings to a tracker. Each is a time in seconds, a signal, and how much of 1000 is available.
    fn track(flags: &str, readings: &[(u64, EvictionSignal, i64)]) -> Vec<String> {
        let config = Config::sample(flags).kubelet;
        let start = Instant::now();
        let mut tracker = ThresholdTracker::default();
        let update = |&(second, signal, available): &(u64, EvictionSignal, i64)| {
            let observations = [(signal, Availability { available, capacity: 1000 })].into();
            let (pressure, due) = tracker.update(&config, &observations, start + Duration::from_secs(second));
            let words = [(pressure.memory, "memory"), (pressure.disk, "disk"), (pressure.pids, "pids")];
            let due = due.iter().map(|threshold| (true, if threshold.is_hard { "hard" } else { "soft" }));
            words.into_iter().chain(due).filter(|(holds, _)| *holds).map(|(_, word)| word).collect::<Vec<_>>().join(" ")
        };
        readings.iter().map(update).collect()
    }

    #[test]
    fn a_hard_threshold_holds_until_the_minimum_is_reclaimed_and_its_pressure_lingers() {
        let flags = "--eviction-hard=nodefs.available<10% --eviction-minimum-reclaim=nodefs.available=50";
        let readings = [(0, 100), (10, 99), (20, 149), (30, 150), (40, 120), (319, 120), (320, 120)];
        let found = track(flags, &readings.map(|(second, free)| (second, EvictionSignal::NodeFsBytes, free)));
        assert_eq!(found, ["", "disk hard", "disk hard", "disk", "disk", "disk", ""]);
    }

    #[test]
    fn a_soft_threshold_has_to_be_met_for_its_whole_grace_period() {
        let flags = "--eviction-hard=pid.available<5 --eviction-soft=pid.available<7 --eviction-soft-grace-period=pid.available=1m";
        let readings = [(0, 6), (50, 7), (60, 6), (119, 6), (120, 6), (121, 4)];
        let found = track(flags, &readings.map(|(second, free)| (second, EvictionSignal::Pids, free)));
        assert_eq!(found, ["pids", "pids", "pids", "pids", "pids soft", "pids hard soft"]);
    }

    #[test]
    fn the_threshold_of_pods_applies_to_what_the_reservations_leave() {
        let flags = "--eviction-hard=memory.available<100 --kube-reserved=memory=300";
        let found = track(
            flags,
            &[
                (0, EvictionSignal::Memory, 399),
                (1, EvictionSignal::AllocatableMemory, 400),
                (2, EvictionSignal::AllocatableMemory, 399),
            ],
        );
        assert_eq!(found, ["", "", "memory hard"]);
    }
}
