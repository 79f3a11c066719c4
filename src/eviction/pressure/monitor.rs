//! The task that observes the eviction signals, publishes the node's pressure, and says which thresholds call for an
//! eviction.

use std::sync::Arc;
use std::time::Duration;

use keelet_config::{Config, EvictionSignal};
use keelet_host::blocking;
use keelet_host::cgroups::memory_notifier::MemoryNotifier;
use keelet_host::machine::Machine;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep};
use tracing::debug;

use super::conditions::Pressure;
use super::observer::Observer;
use super::page_cache::CacheReclaimer;
use super::thresholds::{self, Threshold, ThresholdTracker};
use crate::problems::Problem;
use crate::resources::CgroupManager;
use crate::runtime::Runtime;
use crate::supervisor;
use crate::watch_channel::send_if_different;

const MAX_INTERVAL: Duration = Duration::from_secs(10);
const MIN_INTERVAL: Duration = Duration::from_millis(500);
/// The kernel's notifications miss some ways of reaching a threshold. So the next observation also comes before memory
/// that grows by this many bytes a second could reach one.
const MAX_MEMORY_GROWTH_PER_SECOND: f64 = (4u64 << 30) as f64;

/// A handle to the monitor's task.
#[derive(Clone)]
pub struct PressureMonitor {
    pub pressure: watch::Receiver<Pressure>,
    /// The thresholds that call for an eviction, hard ones first. Every observation that finds any notifies the
    /// receivers, even if they are the same as before.
    pub(in crate::eviction) due_thresholds: watch::Receiver<Vec<Threshold>>,
    requests: mpsc::Sender<oneshot::Sender<()>>,
}

impl PressureMonitor {
    /// Starts the task, and returns after its first observation, so that the Node's conditions are never a guess.
    pub async fn start(
        config: Arc<Config>,
        last_known_good: watch::Receiver<Arc<Config>>,
        machine: Arc<Machine>,
        cgroups: Arc<CgroupManager>,
        runtime: Runtime,
    ) -> Self {
        let pressure = watch::Sender::default();
        let due_thresholds = watch::Sender::default();
        let (requests, inbox) = mpsc::channel(8);
        let monitor = Self { pressure: pressure.subscribe(), due_thresholds: due_thresholds.subscribe(), requests };
        let observer = Observer::new(config, machine, cgroups, runtime).await;
        supervisor::spawn(
            "pressure monitor",
            run(Arc::new(observer), last_known_good, inbox, pressure, due_thresholds),
        );
        monitor.measure().await;
        monitor
    }

    /// Returns the thresholds that call for an eviction, by an observation that begins after this call.
    pub(in crate::eviction) async fn measure(&self) -> Vec<Threshold> {
        let (request, done) = oneshot::channel();
        drop(self.requests.send(request).await);
        drop(done.await);
        self.due_thresholds.borrow().clone()
    }
}

/// Observes on request, when the kernel notifies, and at an interval that shortens as memory runs out.
async fn run(
    observer: Arc<Observer>,
    last_known_good: watch::Receiver<Arc<Config>>,
    mut inbox: mpsc::Receiver<oneshot::Sender<()>>,
    pressure: watch::Sender<Pressure>,
    due_thresholds: watch::Sender<Vec<Threshold>>,
) {
    let mut tracker = ThresholdTracker::default();
    let reclaimer = CacheReclaimer::default();
    let observe = || {
        let observer = observer.clone();
        blocking(move || observer.observe())
    };
    let mut requester = inbox.recv().await;
    let psi_notifier = observer.cgroups.is_v2().then(|| log_failure(MemoryNotifier::at_stall())).flatten();
    loop {
        let last_known_good = last_known_good.borrow().clone();
        let mut observations = observe().await;
        if reclaimer.reclaim(&observer, tracker.memory_shortfalls(&last_known_good.kubelet, &observations)).await {
            observations = observe().await;
        }
        let unknown: Vec<_> = [EvictionSignal::Memory, EvictionSignal::NodeFsBytes, EvictionSignal::Pids]
            .into_iter()
            .filter(|signal| !observations.contains_key(signal))
            .map(EvictionSignal::name)
            .collect();
        Problem::ResourcesNotMeasured.set("", (!unknown.is_empty()).then(|| unknown.join(", ")));

        let (conditions, due) = tracker.update(&last_known_good.kubelet, &observations, Instant::now());
        let active = thresholds::met(&observer.config.kubelet, &observations);
        let conditions = Pressure {
            signal_met_on_trial: tracker.first_without_pressure(&active),
            is_active_threshold_met: !active.is_empty(),
            ..conditions
        };
        for (name, is_true) in
            [("MemoryPressure", conditions.memory), ("DiskPressure", conditions.disk), ("PIDPressure", conditions.pids)]
        {
            Problem::NodePressure.set(name, is_true.then_some(name));
        }
        send_if_different(&pressure, conditions);
        due_thresholds.send_if_modified(|current| {
            let should_notify = !current.is_empty() || !due.is_empty();
            *current = due;
            should_notify
        });
        if let Some(requester) = requester.take() {
            requester.send(()).ok();
        }

        let headroom = thresholds::memory_headroom(&last_known_good.kubelet, &observations);
        let interval = headroom
            .map_or(MAX_INTERVAL, |bytes| Duration::from_secs_f64(bytes.max(0) as f64 / MAX_MEMORY_GROWTH_PER_SECOND));
        let interval = interval.clamp(MIN_INTERVAL, MAX_INTERVAL);
        // A usage threshold of cgroup v1 costs the kernel an RCU grace period, which is not worth it for a short wait.
        let cgroups = observer.cgroups.clone();
        let notify_after = headroom.filter(|_| interval > 2 * MIN_INTERVAL && !observer.cgroups.is_v2());
        let usage_notifier = match notify_after {
            Some(bytes) => blocking(move || log_failure(cgroups.notify_after_growth(bytes))).await,
            None => None,
        };
        let notified = futures::future::OptionFuture::from(
            psi_notifier.as_ref().or(usage_notifier.as_ref()).map(|notifier| notifier.notified()),
        );
        tokio::select! {
            () = sleep(interval) => {}
            Some(()) = notified => {}
            Some(request) = inbox.recv() => requester = Some(request),
        }
        if usage_notifier.is_some() {
            blocking(move || drop(usage_notifier)).await;
        }
    }
}

fn log_failure(notifier: std::io::Result<MemoryNotifier>) -> Option<MemoryNotifier> {
    notifier.inspect_err(|error| debug!(%error, "the kernel gives no notice of memory pressure")).ok()
}
