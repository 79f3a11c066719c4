//! Measures memory, disk space and PIDs, and tells whether the node is short of them.

mod thresholds;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use keelet_config::{Config, Signal};
use keelet_host::cgroups::memory_notifier::MemoryNotifier;
use keelet_host::machine::{Machine, Supply};
use keelet_host::{blocking, machine};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep};
use tracing::{debug, warn};

use self::thresholds::{History, Supplies};
pub use self::thresholds::{Resource, Shortage};
use crate::resources::CgroupManager;
use crate::runtime::Runtime;
use crate::supervisor;

const SLOWEST: Duration = Duration::from_secs(10);
const QUICKEST: Duration = Duration::from_millis(500);
/// The kernel's alarms miss some ways to a threshold, so the next look also comes before this rate could reach it.
const BYTES_PER_SECOND: f64 = (4u64 << 30) as f64;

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

#[derive(Clone)]
pub struct Monitor {
    pub pressure: watch::Receiver<Pressure>,
    /// Those that call for an eviction, the hard ones first. Each measurement that finds any is news.
    pub(super) shortages: watch::Receiver<Vec<Shortage>>,
    requests: mpsc::Sender<oneshot::Sender<()>>,
}

impl Monitor {
    /// Returns after the first measurement, so that the node never reports a guess.
    pub async fn start(
        config: Arc<Config>,
        last_known_good: watch::Receiver<Arc<Config>>,
        machine: Arc<Machine>,
        cgroups: Arc<CgroupManager>,
        runtime: Runtime,
    ) -> Self {
        let pressure = watch::Sender::default();
        let shortages = watch::Sender::default();
        let (requests, inbox) = mpsc::channel(8);
        let monitor = Self { pressure: pressure.subscribe(), shortages: shortages.subscribe(), requests };
        let gauges = Gauges { config, machine, cgroups, images: locate_images(runtime).await };
        supervisor::spawn("pressure monitor", Arc::new(gauges).watch(last_known_good, inbox, pressure, shortages));
        monitor.measure().await;
        monitor
    }

    /// By a measurement that begins after this call.
    pub(super) async fn measure(&self) -> Vec<Shortage> {
        let (request, done) = oneshot::channel();
        drop(self.requests.send(request).await);
        drop(done.await);
        self.shortages.borrow().clone()
    }
}

/// Where the runtime keeps its images. If it cannot tell at once, it is asked on the side.
async fn locate_images(runtime: Runtime) -> watch::Receiver<Option<PathBuf>> {
    let (sender, mut place) = watch::channel(None);
    supervisor::spawn("image filesystem lookup", async move {
        while sender.borrow().is_none() {
            sender.send_replace(runtime.image_store().await.ok().map(|store| store.images));
            sleep(SLOWEST).await;
        }
    });
    drop(tokio::time::timeout(SLOWEST, place.changed()).await);
    place
}

struct Gauges {
    config: Arc<Config>,
    machine: Arc<Machine>,
    cgroups: Arc<CgroupManager>,
    images: watch::Receiver<Option<PathBuf>>,
}

impl Gauges {
    async fn watch(
        self: Arc<Self>,
        last_known_good: watch::Receiver<Arc<Config>>,
        mut inbox: mpsc::Receiver<oneshot::Sender<()>>,
        pressure: watch::Sender<Pressure>,
        shortages: watch::Sender<Vec<Shortage>>,
    ) {
        let mut history = History::default();
        let mut told = Vec::new();
        let mut asker = inbox.recv().await;
        let stall = self.cgroups.is_v2().then(|| alarm(MemoryNotifier::at_stall())).flatten();
        loop {
            let gauges = self.clone();
            let last_known_good = last_known_good.borrow().clone();
            let supplies = blocking(move || gauges.read()).await;
            let unknown: Vec<_> = [Signal::Memory, Signal::NodeFsBytes, Signal::Pids]
                .into_iter()
                .filter(|signal| !supplies.contains_key(signal))
                .collect();
            if !unknown.is_empty() && unknown != told {
                warn!(signals = ?unknown, "cannot measure all of the node's resources");
            }
            told = unknown;

            let (found, due) = history.judge(&last_known_good.kubelet, &supplies, Instant::now());
            let active = thresholds::met(&self.config.kubelet, &supplies);
            let found = Pressure { by_trial: history.news_among(&active), by_active: !active.is_empty(), ..found };
            pressure.send_if_modified(|old| std::mem::replace(old, found) != found);
            shortages.send_if_modified(|old| !std::mem::replace(old, due).is_empty() || !old.is_empty());
            asker.take().map(|asker| asker.send(()));

            let headroom = thresholds::memory_headroom(&last_known_good.kubelet, &supplies);
            let pause =
                headroom.map_or(SLOWEST, |bytes| Duration::from_secs_f64(bytes.max(0) as f64 / BYTES_PER_SECOND));
            let pause = pause.clamp(QUICKEST, SLOWEST);
            // Setting an alarm costs the kernel a grace period, which is not worth it for a short pause.
            let cgroups = self.cgroups.clone();
            let needs_alarm = headroom.filter(|_| pause > 2 * QUICKEST && !self.cgroups.is_v2());
            let usage = match needs_alarm {
                Some(bytes) => blocking(move || alarm(cgroups.alarm_after(bytes))).await,
                None => None,
            };
            let rung = futures::future::OptionFuture::from(stall.as_ref().or(usage.as_ref()).map(|alarm| alarm.rung()));
            tokio::select! {
                () = sleep(pause) => {}
                Some(()) = rung => {}
                Some(request) = inbox.recv() => asker = Some(request),
            }
            if usage.is_some() {
                blocking(move || drop(usage)).await;
            }
        }
    }

    /// What cannot be measured is left out. Blocks.
    fn read(&self) -> Supplies {
        let mut supplies = Supplies::new();
        let all_memory = self.machine.memory_bytes;
        let rest = |capacity: i64, used: i64| Supply { available: capacity - used, capacity };
        let all_pods = self.cgroups.shared_paths().swap_remove(0);
        for (signal, cgroup) in [(Signal::Memory, PathBuf::new()), (Signal::AllocatableMemory, all_pods)] {
            supplies
                .extend(self.cgroups.gauge(&cgroup).memory().map(|used| (signal, rest(all_memory, used.working_set))));
        }
        supplies.extend(machine::task_count().map(|used| (Signal::Pids, rest(self.machine.max_pids, used))));
        let disks = [
            (Some(self.config.paths.root.clone()), Signal::NodeFsBytes, Signal::NodeFsInodes),
            (self.images.borrow().clone(), Signal::ImageFsBytes, Signal::ImageFsInodes),
        ];
        for (path, bytes, inodes) in disks {
            if let Some(Ok(disk)) = path.as_deref().map(machine::filesystem) {
                supplies.extend([(bytes, disk.bytes), (inodes, disk.inodes)]);
            }
        }
        supplies
    }
}

fn alarm(set: std::io::Result<MemoryNotifier>) -> Option<MemoryNotifier> {
    set.inspect_err(|error| debug!(%error, "the kernel gives no notice of memory pressure")).ok()
}
