//! Measures the storage that pods use: writable layers, logs, volumes, and the filesystems that hold them.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use keelet_config::Config;
use keelet_host::files::disk_usage;
use keelet_host::files::disk_usage::UsedSpace;
use keelet_host::machine::FilesystemStats;
use keelet_host::{blocking, machine};
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::measurement_cache::{Freshness, MeasurementCache};
use super::sandbox_files;
use super::storage_usage::{ContainerLogs, FsStats, PodStorageUsage, VolumeUsage, WritableLayers};
use crate::flow_control::ConcurrencyLimiter;
use crate::metrics::Histogram;
use crate::pod;
use crate::pod::{PodSnapshot, PodStore};
use crate::runtime::{ImageFsInfo, Runtime, cri};
use crate::volume::VolumeManager;
use crate::volume::stats::{UsageSource, VolumeStats};

const MAX_CONCURRENT_WALKS: usize = 2;
/// A scrape makes a few quick measurements for each pod at once, and each would get a thread of its own.
const MAX_QUICK_MEASUREMENTS: usize = 4;
/// A measurement that takes longer may hang on a server, and no longer holds the others up.
const QUICK_MEASUREMENT_TIME: Duration = Duration::from_millis(5);
/// The runtime itself measures no more often than this.
const RUNTIME_STATS_PERIOD: Duration = Duration::from_secs(10);
/// Leaves the runtime a second to answer before its last figures are too old.
pub(super) const PREFETCH_PERIOD: Duration = RUNTIME_STATS_PERIOD.saturating_sub(Duration::from_secs(1));
/// With `volumeStatsAggPeriod` off, claims are not measured. Other storage still is, at this period, because it counts
/// against limits.
const FALLBACK_VOLUME_PERIOD: Duration = Duration::from_secs(60);
/// A container's mounts never change, so they are asked for again only because the last call may have failed.
const MOUNTS_PERIOD: Duration = Duration::from_secs(600);
/// How long a scrape waits for slow measurements.
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(2);

static COLLECTION_DURATION: Histogram = Histogram::new(
    "kubelet_volume_metric_collection_duration_seconds",
    "The times of walks through volumes and logs",
    &["metric_source"],
);

/// Measures on demand, and caches each result.
pub struct StorageStats {
    config: Arc<Config>,
    runtime: Runtime,
    volumes: Arc<VolumeManager>,
    pods: PodStore,
    walk_permits: Arc<Semaphore>,
    quick_measurements: ConcurrencyLimiter,
    directories: MeasurementCache<PathBuf, UsedSpace>,
    filesystems: MeasurementCache<PathBuf, FilesystemStats>,
    /// Keyed by pod UID. The list includes the figures that CSI drivers report.
    volume_lists: MeasurementCache<String, Arc<[VolumeStats]>>,
    /// Keyed by pod UID. The key `None` stands for all pods.
    layers: MeasurementCache<Option<String>, Arc<WritableLayers>>,
    /// Keyed like `layers`.
    logs: MeasurementCache<Option<String>, Arc<ContainerLogs>>,
    image_fs_info: MeasurementCache<(), ImageFsInfo>,
    /// Keyed by pod UID.
    pod_files: MeasurementCache<String, UsedSpace>,
    /// Keyed by container id.
    sandbox_files: MeasurementCache<String, Arc<[PathBuf]>>,
}

impl StorageStats {
    pub(super) fn new(config: Arc<Config>, runtime: Runtime, volumes: Arc<VolumeManager>, pods: PodStore) -> Self {
        let walk_permits = Arc::new(Semaphore::new(MAX_CONCURRENT_WALKS));
        Self {
            config,
            runtime,
            volumes,
            pods,
            walk_permits,
            quick_measurements: ConcurrencyLimiter::new(MAX_QUICK_MEASUREMENTS, QUICK_MEASUREMENT_TIME),
            directories: MeasurementCache::default(),
            filesystems: MeasurementCache::default(),
            volume_lists: MeasurementCache::default(),
            layers: MeasurementCache::default(),
            logs: MeasurementCache::default(),
            image_fs_info: MeasurementCache::default(),
            pod_files: MeasurementCache::default(),
            sandbox_files: MeasurementCache::default(),
        }
    }

    pub(super) fn scrape_freshness(&self) -> Freshness {
        let period = self.config.kubelet.volume_stats_agg_period.0;
        Freshness {
            max_age: if period.is_zero() { FALLBACK_VOLUME_PERIOD } else { period },
            deadline: Instant::now() + SCRAPE_TIMEOUT,
        }
    }

    /// Asks the runtime again for the writable layers and the image filesystem, without waiting for the answers.
    pub(super) async fn prefetch(&self) {
        let at_once = Freshness { max_age: Duration::ZERO, deadline: Instant::now() };
        tokio::join!(self.layers(None, at_once), self.image_fs_info_within(at_once));
    }

    /// Returns the writable layers of the pod with this UID, or of all pods.
    pub async fn layers(&self, uid: Option<&str>, freshness: Freshness) -> Arc<WritableLayers> {
        let runtime = self.runtime.clone();
        let uid = uid.map(str::to_owned);
        let freshness = Freshness { max_age: freshness.max_age.min(RUNTIME_STATS_PERIOD), ..freshness };
        let layers = self.layers.get(uid.clone(), freshness, async move {
            let by_id =
                |container: cri::ContainerStats| Some((container.attributes?.id, container.writable_layer?.used()));
            Some(Arc::new(
                runtime.list_container_stats(uid.as_deref()).await.ok()?.into_iter().filter_map(by_id).collect(),
            ))
        });
        layers.await.unwrap_or_default()
    }

    pub async fn image_fs_info(&self, freshness: Freshness) -> Option<ImageFsInfo> {
        self.image_fs_info_within(Freshness { max_age: RUNTIME_STATS_PERIOD, ..freshness }).await
    }

    async fn image_fs_info_within(&self, freshness: Freshness) -> Option<ImageFsInfo> {
        let runtime = self.runtime.clone();
        self.image_fs_info.get((), freshness, async move { runtime.image_fs_info().await.ok() }).await
    }

    pub async fn filesystem(&self, path: PathBuf, freshness: Freshness) -> Option<FilesystemStats> {
        self.filesystem_within(path, Freshness { max_age: freshness.max_age.min(Duration::from_secs(1)), ..freshness })
            .await
    }

    async fn filesystem_within(&self, path: PathBuf, freshness: Freshness) -> Option<FilesystemStats> {
        let key = path.clone();
        let measure = blocking(move || machine::filesystem_stats(&path).ok());
        self.filesystems.get(key, freshness, self.quick_measurements.clone().run(measure)).await
    }

    /// Measures all of a pod's storage. `layers` and `logs` come from the methods of those names, so that one call can
    /// serve many pods.
    pub async fn of_pod(
        &self,
        snapshot: &PodSnapshot,
        layers: &WritableLayers,
        logs: &ContainerLogs,
        freshness: Freshness,
    ) -> PodStorageUsage {
        let running = &snapshot.running.containers;
        let measures_volumes = !self.config.kubelet.volume_stats_agg_period.0.is_zero();
        let (volumes, files) = tokio::join!(
            self.volumes(snapshot, freshness, |volume| measures_volumes || volume.claim.is_none()),
            self.files(snapshot, freshness)
        );
        PodStorageUsage {
            layers: running
                .iter()
                .filter_map(|container| Some((container.name.clone(), *layers.get(&container.id)?)))
                .collect(),
            logs: logs.get(&snapshot.pod.meta.uid).cloned().unwrap_or_default(),
            volumes,
            files: files.unwrap_or_default(),
        }
    }

    /// Returns the logs of the pod with this UID, or of all pods that have a sandbox.
    pub async fn logs(&self, uid: Option<&str>, freshness: Freshness) -> Arc<ContainerLogs> {
        let freshness = Freshness { max_age: freshness.max_age.min(RUNTIME_STATS_PERIOD), ..freshness };
        let config = self.config.clone();
        let pods = self.pods.clone();
        let wanted = uid.map(str::to_owned);
        // Log directories are flat and small, so this takes no permit, and never queues behind a large volume.
        let measure = blocking(move || {
            let _timer = COLLECTION_DURATION.with(&["du"]).start_timer();
            let of_pod = |PodSnapshot { pod, .. }: PodSnapshot| {
                let log_dir = pod::log_dir(&config.paths, &pod);
                let names = pod.containers().map(|(_, container)| &container.name);
                let by_name = names.map(|name| (name.clone(), disk_usage::measure_tree(&log_dir.join(name))));
                (pod.meta.uid.clone(), by_name.collect())
            };
            let snapshots = match &wanted {
                Some(uid) => Vec::from_iter(pods.get(uid)),
                None => pods.all().into_iter().filter(|snapshot| snapshot.running.sandbox.is_some()).collect(),
            };
            Some(Arc::new(snapshots.into_iter().map(of_pod).collect()))
        });
        self.logs.get(uid.map(str::to_owned), freshness, measure).await.unwrap_or_default()
    }

    /// Measures the files that are counted in [`PodStorageUsage::files`].
    async fn files(&self, snapshot: &PodSnapshot, freshness: Freshness) -> Option<UsedSpace> {
        let uid = &snapshot.pod.meta.uid;
        let pod_dir = self.config.paths.pod(uid);
        let mut paths = BTreeSet::from([pod_dir.join("etc-hosts"), pod_dir.join("containers")]);
        for container in &snapshot.running.containers {
            let runtime = self.runtime.clone();
            let id = container.id.clone();
            let query = async move {
                Some(sandbox_files::host_paths(&runtime.container_status(&id, true).await.ok()??).into())
            };
            let freshness = Freshness { max_age: MOUNTS_PERIOD, ..freshness };
            paths.extend(
                self.sandbox_files.get(container.id.clone(), freshness, query).await.unwrap_or_default().to_vec(),
            );
        }
        // These are a few small files, which need not wait for a permit behind the walk of a volume.
        let measure = blocking(move || Some(paths.iter().map(|path| disk_usage::measure_tree(path)).sum()));
        self.pod_files.get(uid.clone(), freshness, self.quick_measurements.clone().run(measure)).await
    }

    /// Measures those of a pod's volumes that `is_wanted` accepts. One that cannot be measured is left out.
    pub async fn volumes(
        &self,
        snapshot: &PodSnapshot,
        freshness: Freshness,
        is_wanted: impl Fn(&VolumeStats) -> bool,
    ) -> Vec<VolumeUsage> {
        let volumes = self.volumes.clone();
        let uid = snapshot.pod.meta.uid.clone();
        let listed =
            self.volume_lists.get(uid.clone(), freshness, async move { Some(volumes.stats(&uid).await.into()) }).await;
        let listed = listed.unwrap_or_default();
        let measured = listed.iter().filter(|volume| is_wanted(volume)).map(|volume| self.volume(volume, freshness));
        join_all(measured.collect::<Vec<_>>()).await.into_iter().flatten().collect()
    }

    async fn volume(&self, volume: &VolumeStats, freshness: Freshness) -> Option<VolumeUsage> {
        let (fs_stats, local) = match volume.measure {
            UsageSource::Reported { bytes, inodes } => (FsStats { bytes, inodes }, None),
            UsageSource::StatFs => {
                (FsStats::on(Some(self.filesystem(volume.path.clone(), freshness).await?), None), None)
            }
            UsageSource::ProjectedStatFs => {
                (FsStats::on(Some(self.filesystem_within(volume.path.clone(), freshness).await?), None), None)
            }
            UsageSource::DiskUsage => {
                let used = self.directory(volume.path.clone(), freshness).await?;
                (FsStats::on(self.filesystem(self.config.paths.root.clone(), freshness).await, Some(used)), Some(used))
            }
        };
        Some(VolumeUsage { name: volume.name.clone(), claim: volume.claim.clone(), fs_stats, local })
    }

    async fn directory(&self, path: PathBuf, freshness: Freshness) -> Option<UsedSpace> {
        let walk_permits = self.walk_permits.clone();
        let walk = self.directories.get(path.clone(), freshness, async move {
            let _permit = walk_permits.acquire().await;
            let _timer = COLLECTION_DURATION.with(&["du"]).start_timer();
            Some(blocking(move || disk_usage::measure_tree(&path)).await)
        });
        walk.await
    }
}
