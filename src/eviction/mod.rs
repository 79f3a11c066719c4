//! Evicts pods while the node is short of something, one at a time and measuring anew after each.
//! Each resource has a loop of its own, so that a walk of a full disk never delays relief from a lack of memory.

mod limits;
pub mod pressure;
mod ranking;

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures::future::join_all;
use keelet_config::{Config, Signal};
use keelet_host::blocking;
use keelet_model::{MEMORY, Quantity, STORAGE, seconds};
use prometheus::IntCounterVec;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tracing::warn;

use self::pressure::{Monitor, Resource, Shortage};
use self::ranking::Candidate;
use crate::gc::images::Collector;
use crate::metrics;
use crate::pod::{Failure, PodSnapshot, Stage};
use crate::stats::Stats;
use crate::stats::disks::{Freshness, PodDisks};

const HARD_GRACE: Duration = Duration::from_secs(1);
/// How long an evicted pod may take to give back what it held, before the next one goes.
const CLEAN_UP: Duration = Duration::from_secs(30);
const REST: Duration = Duration::from_secs(10);

static EVICTIONS: LazyLock<IntCounterVec> =
    LazyLock::new(|| metrics::counter("kubelet_evictions", "Evicted pods", &["eviction_signal"]));

pub struct Evictor {
    pub config: Arc<Config>,
    pub cgroups: Arc<crate::resources::CgroupManager>,
    pub events: crate::client::events::EventRecorder,
    pub stats: Arc<Stats>,
    pub monitor: Monitor,
    pub images: Arc<Collector>,
    pub last_known_good: watch::Receiver<Arc<Config>>,
}

impl Evictor {
    pub async fn run(&self) {
        let loops = [Resource::Memory, Resource::Disk, Resource::Pids].map(|resource| self.relieve(resource));
        tokio::join!(join_all(loops), limits::enforce(self));
    }

    async fn relieve(&self, resource: Resource) {
        let mut news = self.monitor.shortages.clone();
        let worst = |all: &[Shortage]| all.iter().find(|one| one.resource() == resource).copied();
        while news.wait_for(|all| worst(all).is_some()).await.is_ok() {
            let Some(mut shortage) = worst(&self.monitor.measure().await) else { continue };
            self.events.warning("EvictionThresholdMet", format!("Attempting to reclaim {}", name_of(shortage.signal)));
            if resource == Resource::Disk {
                self.reclaim(shortage.signal).await;
                let Some(remaining) = worst(&self.monitor.measure().await) else { continue };
                shortage = remaining;
            }
            let Some(victim) = ranking::first(self.candidates(shortage.signal).await, shortage.signal) else {
                warn!(signal = shortage.signal.name(), "the node is short, and has no pod that may be evicted");
                sleep(REST).await;
                continue;
            };
            let limit = seconds(self.last_known_good.borrow().kubelet.eviction_max_pod_grace_period.into());
            let grace =
                if shortage.is_hard { HARD_GRACE } else { limit.min(victim.listing.pod.grace()).max(HARD_GRACE) };
            let message = explanation(&shortage, &victim);
            self.evict(
                &victim.listing,
                &shortage.signal.name(),
                Failure { grace: Some(grace), disruption: Some(message.clone()), ..evicted(message) },
            );

            let turns_hard = news.wait_for(|all| !shortage.is_hard && worst(all).is_some_and(|one| one.is_hard));
            tokio::select! {
                _ = timeout(grace + CLEAN_UP, victim.listing.reaches(Stage::Removed)) => {}
                true = async { turns_hard.await.is_ok() } => {}
            }
        }
    }

    /// What nobody uses goes before any pod does.
    async fn reclaim(&self, signal: Signal) {
        let ended: Vec<PodSnapshot> = self.stats.pods.all().into_iter().filter(PodSnapshot::discard_if_ended).collect();
        drop(
            timeout(
                CLEAN_UP,
                join_all(ended.iter().map(|listing| listing.reaches(Stage::Removed)).collect::<Vec<_>>()),
            )
            .await,
        );
        if self.disks_behind(signal).await.holds_images {
            drop(timeout(4 * CLEAN_UP, self.images.remove_unused()).await);
        }
    }

    async fn disks_behind(&self, signal: Signal) -> Backing {
        let disks = &self.stats.disks;
        let wanted = fresh();
        let device = async |path: Option<std::path::PathBuf>| Some(disks.filesystem(path?, wanted).await?.device);
        let store = disks.image_store(wanted).await;
        let root = device(Some(self.config.paths.root.clone())).await;
        let images = device(store.as_ref().map(|store| store.images.clone())).await.or(root.clone());
        let layers = device(store.map(|store| store.layers)).await.or(root.clone());
        let short = if matches!(signal, Signal::ImageFsBytes | Signal::ImageFsInodes) { &images } else { &root };
        Backing { holds_images: *short == images, holds_layers: *short == layers, holds_pod_files: *short == root }
    }

    /// The pods that may be evicted, each with what it takes of the signal's resource.
    async fn candidates(&self, signal: Signal) -> Vec<Candidate> {
        let pods: Vec<PodSnapshot> =
            self.stats.running_pods().into_iter().filter(|listing| !listing.pod.is_critical()).collect();
        if !matches!(signal, Signal::Memory | Signal::AllocatableMemory | Signal::Pids) {
            return self.candidates_on_disk(pods, signal).await;
        }
        let cgroups = self.cgroups.clone();
        blocking(move || {
            let of_cgroup = |cgroup: &std::path::Path| match signal {
                Signal::Pids => cgroups.gauge(cgroup).threads(),
                _ => cgroups.gauge(cgroup).memory().map(|memory| memory.working_set),
            };
            let measure = |listing: PodSnapshot| {
                let of_containers =
                    || listing.running.containers.iter().filter_map(|one| of_cgroup(one.cgroup.as_ref()?)).sum();
                let used = of_cgroup(&cgroups.path_of(&listing.pod)).unwrap_or_else(of_containers);
                Candidate::new(listing, name_of(signal), used)
            };
            pods.into_iter().map(measure).collect()
        })
        .await
    }

    async fn candidates_on_disk(&self, pods: Vec<PodSnapshot>, signal: Signal) -> Vec<Candidate> {
        let backing = self.disks_behind(signal).await;
        let wanted = fresh();
        let layers = self.stats.disks.layers(None, wanted).await;
        let wanted = fresh();
        let disks =
            join_all(pods.iter().map(|pod| self.stats.disks.of_pod(pod, &layers, wanted)).collect::<Vec<_>>()).await;
        let measure = |(listing, disks): (PodSnapshot, PodDisks)| {
            let parts = [(backing.holds_layers, disks.in_layers()), (backing.holds_pod_files, disks.outside_layers())];
            let used: keelet_host::files::disk_usage::Used =
                parts.into_iter().filter_map(|(counts, used)| counts.then_some(used)).sum();
            Candidate::new(listing, name_of(signal), if name_of(signal) == STORAGE { used.bytes } else { used.inodes })
        };
        pods.into_iter().zip(disks).map(measure).collect()
    }

    fn evict(&self, listing: &PodSnapshot, signal: &str, failure: Failure) {
        listing.events().warning(&failure.reason, &failure.message);
        EVICTIONS.with_label_values(&[signal]).inc();
        listing.end(failure);
    }
}

/// What lies on the filesystem that is short.
struct Backing {
    holds_images: bool,
    holds_layers: bool,
    holds_pod_files: bool,
}

fn fresh() -> Freshness {
    Freshness { max_age: Duration::from_secs(1), deadline: Instant::now() + CLEAN_UP }
}

fn evicted(message: String) -> Failure {
    Failure { grace: Some(HARD_GRACE), discards: true, ..Failure::new("Evicted", message) }
}

fn name_of(signal: Signal) -> &'static str {
    match signal {
        Signal::Memory | Signal::AllocatableMemory => MEMORY,
        Signal::NodeFsBytes | Signal::ImageFsBytes | Signal::ContainerFsBytes => STORAGE,
        Signal::NodeFsInodes | Signal::ImageFsInodes | Signal::ContainerFsInodes => "inodes",
        Signal::Pids => "pids",
    }
}

fn explanation(shortage: &Shortage, victim: &Candidate) -> String {
    let resource = name_of(shortage.signal);
    let spelled = if [MEMORY, STORAGE].contains(&resource) { Quantity::from_bytes } else { Quantity::from_count };
    let [threshold, available, used, requested] =
        [shortage.threshold, shortage.available.max(0), victim.used, victim.requested].map(spelled);
    format!(
        "The node was low on resource: {resource}. Threshold quantity: {threshold}, available: {available}. \
         Pod {} was using {used}, request is {requested}.",
        victim.listing.pod.meta.name
    )
}
