//! What pods take of the node's disks and of their volumes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use keelet_config::Config;
use keelet_host::files::disk_usage;
use keelet_host::files::disk_usage::Used;
use keelet_host::machine::Filesystem;
use keelet_host::{blocking, machine};
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::cached::Cached;
pub use super::cached::Freshness;
use super::sandbox_files;
use crate::pod;
use crate::pod::PodSnapshot;
use crate::runtime::{ImageStore, Runtime, wire};
use crate::volume::Volumes;
use crate::volume::stats::{Counts, Measure, VolumeStats};

const WALKS_AT_ONCE: usize = 2;
/// The runtime itself measures no more often.
const RUNTIME_PERIOD: Duration = Duration::from_secs(10);
/// With `volumeStatsAggPeriod` off, claims are not measured. The rest still is, because it counts against limits.
const UNASKED_PERIOD: Duration = Duration::from_secs(60);
/// A container's mounts never change, so they are asked for again only because the last call may have failed.
const MOUNTS_PERIOD: Duration = Duration::from_secs(600);
/// How long a scrape waits for what is slow.
const SCRAPE_PATIENCE: Duration = Duration::from_secs(2);

pub struct Disks {
    config: Arc<Config>,
    runtime: Runtime,
    volumes: Arc<Volumes>,
    walkers: Arc<Semaphore>,
    trees: Cached<PathBuf, Used>,
    filesystems: Cached<PathBuf, Filesystem>,
    /// By pod UID, as the next. A CSI driver's figures come with the list.
    volume_lists: Cached<String, Arc<[VolumeStats]>>,
    layers: Cached<Option<String>, Arc<Layers>>,
    images: Cached<(), ImageStore>,
    /// Keyed by pod UID.
    pod_files: Cached<String, Used>,
    /// Keyed by container id.
    sandbox_files: Cached<String, Arc<[PathBuf]>>,
}

/// The writable layers, by container id.
pub type Layers = BTreeMap<String, Used>;

#[derive(Clone, Copy, Default)]
pub struct Space {
    pub bytes: Option<Counts>,
    pub inodes: Option<Counts>,
}

pub struct Volume {
    pub name: String,
    pub claim: Option<(String, String)>,
    pub space: Space,
    /// Set if it lies on the node's disk.
    pub local: Option<Used>,
}

#[derive(Default)]
pub struct PodDisks {
    /// By container name, as the next.
    pub layers: BTreeMap<String, Used>,
    pub logs: BTreeMap<String, Used>,
    pub volumes: Vec<Volume>,
    /// What else its containers can write: termination messages, and `hosts`, `hostname` and `resolv.conf` in /etc.
    pub files: Used,
}

impl PodDisks {
    pub fn in_layers(&self) -> Used {
        self.layers.values().copied().sum()
    }

    pub fn outside_layers(&self) -> Used {
        let volumes = self.volumes.iter().filter_map(|volume| volume.local);
        self.logs.values().copied().chain(volumes).chain([self.files]).sum()
    }

    pub fn ephemeral(&self) -> Used {
        [self.in_layers(), self.outside_layers()].into_iter().sum()
    }
}

impl Space {
    /// `used` of a filesystem, or what all on it use.
    pub fn on(disk: Option<Filesystem>, used: Option<Used>) -> Self {
        let Some(Filesystem { bytes, inodes, used: by_all, .. }) = disk else { return Self::default() };
        let used = used.unwrap_or(by_all);
        Self {
            bytes: Some(Counts { capacity: bytes.capacity, available: bytes.available, used: used.bytes }),
            inodes: Some(Counts { capacity: inodes.capacity, available: inodes.available, used: used.inodes }),
        }
    }
}

impl Disks {
    pub(super) fn new(config: Arc<Config>, runtime: Runtime, volumes: Arc<Volumes>) -> Self {
        let walkers = Arc::new(Semaphore::new(WALKS_AT_ONCE));
        let (trees, filesystems, volume_lists, layers, images) = Default::default();
        Self {
            config,
            runtime,
            volumes,
            walkers,
            trees,
            filesystems,
            volume_lists,
            layers,
            images,
            pod_files: Cached::default(),
            sandbox_files: Cached::default(),
        }
    }

    pub(super) fn for_a_scrape(&self) -> Freshness {
        let period = self.config.kubelet.volume_stats_agg_period.0;
        Freshness {
            max_age: if period.is_zero() { UNASKED_PERIOD } else { period },
            deadline: Instant::now() + SCRAPE_PATIENCE,
        }
    }

    /// Of one pod, or of all.
    pub async fn layers(&self, uid: Option<&str>, wanted: Freshness) -> Arc<Layers> {
        let runtime = self.runtime.clone();
        let uid = uid.map(str::to_owned);
        let wanted = Freshness { max_age: wanted.max_age.min(RUNTIME_PERIOD), ..wanted };
        let layers = self.layers.get(uid.clone(), wanted, async move {
            let by_id = |one: wire::ContainerStats| Some((one.attributes?.id, one.writable_layer?.used()));
            Some(Arc::new(
                runtime.list_container_stats(uid.as_deref()).await.ok()?.into_iter().filter_map(by_id).collect(),
            ))
        });
        layers.await.unwrap_or_default()
    }

    pub async fn image_store(&self, wanted: Freshness) -> Option<ImageStore> {
        let runtime = self.runtime.clone();
        let wanted = Freshness { max_age: RUNTIME_PERIOD, ..wanted };
        self.images.get((), wanted, async move { runtime.image_store().await.ok() }).await
    }

    pub async fn filesystem(&self, path: PathBuf, wanted: Freshness) -> Option<Filesystem> {
        let wanted = Freshness { max_age: wanted.max_age.min(Duration::from_secs(1)), ..wanted };
        self.filesystems.get(path.clone(), wanted, blocking(move || machine::filesystem(&path).ok())).await
    }

    pub async fn of_pod(&self, listing: &PodSnapshot, layers: &Layers, wanted: Freshness) -> PodDisks {
        let running = &listing.running.containers;
        let log_dir = pod::log_dir(&self.config.paths, &listing.pod);
        let logs = listing.pod.containers().map(async |(_, container)| {
            let wanted = Freshness { max_age: wanted.max_age.min(RUNTIME_PERIOD), ..wanted };
            Some((container.name.clone(), self.tree(log_dir.join(&container.name), wanted).await?))
        });
        let measures_volumes = !self.config.kubelet.volume_stats_agg_period.0.is_zero();
        let (logs, volumes, files) = tokio::join!(
            join_all(logs.collect::<Vec<_>>()),
            self.volumes(listing, wanted, |volume| measures_volumes || volume.claim.is_none()),
            self.files(listing, wanted)
        );
        PodDisks {
            layers: running.iter().filter_map(|one| Some((one.name.clone(), *layers.get(&one.id)?))).collect(),
            logs: logs.into_iter().flatten().collect(),
            volumes,
            files: files.unwrap_or_default(),
        }
    }

    async fn files(&self, listing: &PodSnapshot, wanted: Freshness) -> Option<Used> {
        let uid = &listing.pod.meta.uid;
        let pod_dir = self.config.paths.pod(uid);
        let mut paths = BTreeSet::from([pod_dir.join("etc-hosts"), pod_dir.join("containers")]);
        for container in &listing.running.containers {
            let runtime = self.runtime.clone();
            let id = container.id.clone();
            let ask = async move { Some(sandbox_files::of(&runtime.container_status(&id, true).await.ok()??).into()) };
            let wanted = Freshness { max_age: MOUNTS_PERIOD, ..wanted };
            paths.extend(self.sandbox_files.get(container.id.clone(), wanted, ask).await.unwrap_or_default().to_vec());
        }
        let measure = blocking(move || Some(paths.iter().map(|path| disk_usage::of_tree(path)).sum()));
        self.pod_files.get(uid.clone(), wanted, measure).await
    }

    pub async fn volumes(
        &self,
        listing: &PodSnapshot,
        wanted: Freshness,
        is_wanted: impl Fn(&VolumeStats) -> bool,
    ) -> Vec<Volume> {
        let volumes = self.volumes.clone();
        let uid = listing.pod.meta.uid.clone();
        let listed =
            self.volume_lists.get(uid.clone(), wanted, async move { Some(volumes.stats(&uid).await.into()) }).await;
        let listed = listed.unwrap_or_default();
        let measured = listed.iter().filter(|volume| is_wanted(volume)).map(|volume| self.volume(volume, wanted));
        join_all(measured.collect::<Vec<_>>()).await.into_iter().flatten().collect()
    }

    async fn volume(&self, volume: &VolumeStats, wanted: Freshness) -> Option<Volume> {
        let (space, local) = match volume.measure {
            Measure::Reported { bytes, inodes } => (Space { bytes, inodes }, None),
            Measure::Filesystem => (Space::on(Some(self.filesystem(volume.path.clone(), wanted).await?), None), None),
            Measure::Walk => {
                let used = self.tree(volume.path.clone(), wanted).await?;
                (Space::on(self.filesystem(self.config.paths.root.clone(), wanted).await, Some(used)), Some(used))
            }
        };
        Some(Volume { name: volume.name.clone(), claim: volume.claim.clone(), space, local })
    }

    async fn tree(&self, path: PathBuf, wanted: Freshness) -> Option<Used> {
        let walkers = self.walkers.clone();
        let walk = self.trees.get(path.clone(), wanted, async move {
            let _turn = walkers.acquire().await;
            Some(blocking(move || disk_usage::of_tree(&path)).await)
        });
        walk.await
    }
}
