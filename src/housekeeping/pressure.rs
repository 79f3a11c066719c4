//! Whether the node is short of memory, disk space or PIDs, by the eviction thresholds.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tracing::warn;

use crate::cluster::model::{Amounts, MEMORY};
use crate::config::{Config, KubeletConfig, Signal};
use crate::cri::Runtime;
use crate::host::blocking;
use crate::host::machine::{self, Machine, Supply};
use crate::resources::Cgroups;

const PERIOD: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Pressure {
    pub memory: bool,
    pub disk: bool,
    pub pids: bool,
    /// A signal that is past a threshold only by the configuration on trial. The fields above go by the proven one.
    pub by_trial: Option<Signal>,
    /// Whether any signal is past a threshold of the active configuration, be that on trial or not.
    pub by_active: bool,
}

/// Returns after the first measurement, so that the node never reports a guess.
pub async fn monitor(
    config: Arc<Config>,
    proven: watch::Receiver<Arc<Config>>,
    machine: Arc<Machine>,
    cgroups: Arc<Cgroups>,
    runtime: Runtime,
) -> watch::Receiver<Pressure> {
    let gauges = Arc::new(Gauges { config, machine, cgroups });
    let (sender, mut receiver) = watch::channel(Pressure::default());
    tokio::spawn(async move {
        let (mut history, mut images, mut told) = (History::default(), None, None);
        loop {
            if images.is_none() {
                images = runtime.image_filesystem().await.ok().flatten();
            }
            let (own_gauges, own_images) = (gauges.clone(), images.clone());
            let (supplies, problems) = blocking(move || own_gauges.read(own_images.as_deref())).await;
            if !problems.is_empty() && told.as_ref() != Some(&problems) {
                warn!(?problems, "cannot measure all of the node's resources");
            }
            let proven = proven.borrow().clone();
            let mut pressure = history.judge(&proven.kubelet, &supplies, Instant::now());
            pressure.by_active = short_of(&gauges.config.kubelet, &supplies).next().is_some();
            pressure.by_trial =
                short_of(&gauges.config.kubelet, &supplies).find(|signal| !history.0.contains_key(signal));
            if told.replace(problems).is_none() || *sender.borrow() != pressure {
                sender.send_replace(pressure);
            }
            sleep(PERIOD).await;
        }
    });
    drop(receiver.changed().await);
    receiver
}

struct Gauges {
    config: Arc<Config>,
    machine: Arc<Machine>,
    cgroups: Arc<Cgroups>,
}

impl Gauges {
    /// What could be measured, and why the rest could not. Blocks.
    fn read(&self, images: Option<&Path>) -> (BTreeMap<Signal, Supply>, Vec<String>) {
        let rest = |signal, capacity: i64, used: i64| (signal, Supply { available: capacity - used, capacity });
        let disk = |path: Option<&Path>, bytes, inodes| -> io::Result<Vec<_>> {
            let found = path.map(machine::filesystem).transpose()?;
            Ok(found.into_iter().flat_map(|disk| [(bytes, disk.bytes), (inodes, disk.inodes)]).collect())
        };
        let of_pods = |used| rest(Signal::AllocatableMemory, self.machine.memory_bytes, used);
        let readings = [
            self.cgroups.node_working_set().map(|used| vec![rest(Signal::Memory, self.machine.memory_bytes, used)]),
            self.cgroups.pods_working_set().map(|used| Vec::from_iter(used.map(of_pods))),
            machine::task_count().map(|used| vec![rest(Signal::Pids, self.machine.max_pids, used)]),
            disk(Some(&self.config.paths.root), Signal::NodeFsBytes, Signal::NodeFsInodes),
            disk(images, Signal::ImageFsBytes, Signal::ImageFsInodes),
        ];
        let problems = readings.iter().filter_map(|reading| Some(reading.as_ref().err()?.to_string())).collect();
        (readings.into_iter().flatten().flatten().collect(), problems)
    }
}

/// The signals that are past a threshold of `config`.
fn short_of(config: &KubeletConfig, supplies: &BTreeMap<Signal, Supply>) -> impl Iterator<Item = Signal> {
    let reserved = Amounts::of(&config.kube_reserved).get(MEMORY) + Amounts::of(&config.system_reserved).get(MEMORY);
    let is_short = move |(signal, supply): &(&Signal, &Supply)| {
        let of_pods = **signal == Signal::AllocatableMemory;
        let withheld = if of_pods { reserved } else { 0 };
        let also_pods = of_pods && config.enforce_node_allocatable == ["pods"];
        let hard = config.eviction_hard.get(if also_pods { &Signal::Memory } else { signal });
        let thresholds = hard.into_iter().chain(config.eviction_soft.get(signal));
        let floor = thresholds.map(|threshold| threshold.of(supply.capacity - withheld)).max();
        // Pods that need more than the reservations leave are short even where no threshold says so.
        floor.or(also_pods.then_some(0)).is_some_and(|floor| supply.available - withheld < floor)
    };
    // Some filesystems have no fixed number of inodes, and report none.
    supplies.iter().filter(|(_, supply)| supply.capacity > 0).filter(is_short).map(|(signal, _)| *signal)
}

/// When each signal was last past a threshold.
#[derive(Default)]
struct History(BTreeMap<Signal, Instant>);

impl History {
    /// A pressure outlasts its cause by the transition period, so that it does not flap.
    fn judge(&mut self, config: &KubeletConfig, supplies: &BTreeMap<Signal, Supply>, now: Instant) -> Pressure {
        self.0.retain(|_, last| now.duration_since(*last) < config.eviction_pressure_transition_period.0);
        self.0.extend(short_of(config, supplies).map(|signal| (signal, now)));
        let mut pressure = Pressure::default();
        for signal in self.0.keys() {
            match signal {
                Signal::Memory | Signal::AllocatableMemory => pressure.memory = true,
                Signal::Pids => pressure.pids = true,
                _ => pressure.disk = true,
            }
        }
        pressure
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pressure_lingers_for_the_transition_period() {
        let flags = "--eviction-hard=nodefs.available<10%,nodefs.inodesFree<5,memory.available<100 \
                     --eviction-soft=pid.available<7 --eviction-soft-grace-period=pid.available=1h";
        let (config, start, mut history) = (Config::sample(flags).kubelet, Instant::now(), History::default());
        let mut at = |seconds, signal, available, capacity| {
            let supplies = [(signal, Supply { available, capacity })].into();
            let pressure = history.judge(&config, &supplies, start + Duration::from_secs(seconds));
            (pressure.memory, pressure.disk, pressure.pids)
        };
        assert_eq!(at(0, Signal::NodeFsBytes, 100, 1000), (false, false, false));
        assert_eq!(at(1, Signal::NodeFsInodes, 0, 0), (false, false, false));
        assert_eq!(at(10, Signal::NodeFsBytes, 99, 1000), (false, true, false));
        assert_eq!(at(20, Signal::Pids, 6, 1000), (false, true, true));
        assert_eq!(at(309, Signal::AllocatableMemory, 99, 1000), (true, true, true));
        assert_eq!(at(310, Signal::NodeFsBytes, 500, 1000), (true, false, true));
    }
}
