//! Removes unused images: the least recently used ones when the image filesystem fills, and all that pass a maximum
//! age.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use keelet_config::{Config, KubeletConfig};
use keelet_host::machine::Availability;
use keelet_host::{blocking, machine};
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use crate::client::events::EventRecorder;
use crate::images::ImageManager;
use crate::metrics::Counter;
use crate::pod::{PodStore, Stage};
use crate::problems::Problem;
use crate::runtime;
use crate::runtime::{Health, Runtime, cri};

const PERIOD: Duration = Duration::from_secs(300);

static REMOVED_IMAGES: Counter = Counter::new("kubelet_image_garbage_collected_total", "Removed images", &["reason"]);

/// Why a periodic collection has failed.
#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Runtime(#[from] runtime::Error),
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(
        "the images' disk is over {high_percent}% full, and unused images made up only {freed} of the {excess} bytes to free"
    )]
    TooLittleFreed { high_percent: u32, freed: i64, excess: i64 },
}

/// The image garbage collector. It goes by the last-known-good configuration.
pub struct ImageGarbageCollector {
    runtime: Runtime,
    runtime_health: watch::Receiver<Health>,
    images: Arc<ImageManager>,
    events: EventRecorder,
    pods: PodStore,
    last_known_good: watch::Receiver<Arc<Config>>,
    /// Keyed by image id. The lock also keeps two collections from running at once.
    records: Mutex<BTreeMap<String, ImageRecord>>,
}

#[derive(Clone, Copy)]
struct ImageRecord {
    first_seen: Instant,
    last_used: Option<Instant>,
}

#[derive(Clone)]
struct UnusedImage {
    id: String,
    size: i64,
    record: ImageRecord,
}

impl ImageGarbageCollector {
    pub fn new(
        runtime: Runtime,
        runtime_health: watch::Receiver<Health>,
        images: Arc<ImageManager>,
        events: EventRecorder,
        pods: PodStore,
        last_known_good: watch::Receiver<Arc<Config>>,
    ) -> Arc<Self> {
        Arc::new(Self { runtime, runtime_health, images, events, pods, last_known_good, records: Mutex::default() })
    }

    /// Collects periodically. It starts once all pods are known, because their images count as in use.
    pub async fn run(&self) {
        self.pods.wait_for_sources().await;
        loop {
            let config = self.last_known_good.borrow().clone();
            let outcome = self.enforce_thresholds(&config.kubelet).await;
            Problem::ImageGcFailed.set("", outcome.as_ref().err());
            if let Err(error) = outcome {
                self.events.warning("ImageGCFailed", error.to_string());
            }
            self.images.prune_records().await;
            // A short minimum age shortens the period too, or images would stay for much longer than that age.
            sleep(PERIOD.min(config.kubelet.image_minimum_gc_age.0 * 5 / 2).max(Duration::from_secs(1))).await;
        }
    }

    /// Removes all unused images past the minimum age. Eviction calls this under disk pressure.
    pub async fn remove_unused(&self) {
        let config = self.last_known_good.borrow().clone();
        if let Err(error) = self.collect(&config.kubelet, i64::MAX).await {
            warn!(%error, "cannot remove unused images");
        }
    }

    async fn enforce_thresholds(&self, config: &KubeletConfig) -> Result<(), Error> {
        let path = self.runtime.image_fs_info().await?.images;
        let disk = blocking(move || machine::filesystem_stats(&path)).await?;
        let excess = excess_bytes(disk.bytes, config);
        let freed = self.collect(config, excess).await?;
        if freed < excess {
            return Err(Error::TooLittleFreed { high_percent: config.image_gc_high_threshold_percent, freed, excess });
        }
        Ok(())
    }

    /// Removes images past the maximum age, and others until `bytes_to_free` is reached. Returns the bytes freed.
    async fn collect(&self, config: &KubeletConfig, bytes_to_free: i64) -> Result<i64, runtime::Error> {
        let mut records = self.records.lock().await;
        let mut freed = 0;
        for (image, reason) in images_to_remove(self.unused(&mut records).await?, config, bytes_to_free, Instant::now())
        {
            // A removal takes a while, during which a pod may have come to need the next image.
            if freed > 0 && self.unused(&mut records).await?.iter().all(|unused| unused.id != image.id) {
                continue;
            }
            match self.runtime.remove_image(&image.id).await {
                Ok(()) => {
                    info!(image.id, image.size, reason, "removed an unused image");
                    REMOVED_IMAGES.with(&[reason]).inc();
                    freed += image.size;
                }
                Err(error) => warn!(image.id, %error, "cannot remove an unused image"),
            }
        }
        Ok(freed)
    }

    /// Lists the unused images, and updates `records`. An image is in use if a container was created from it, or a pod
    /// or the runtime itself needs it.
    async fn unused(&self, records: &mut BTreeMap<String, ImageRecord>) -> Result<Vec<UnusedImage>, runtime::Error> {
        let runtime = &self.runtime;
        let now = Instant::now();
        let images = runtime.images().await?;
        let containers = runtime.list_containers(None).await?;
        let mut used: BTreeSet<String> =
            containers.into_iter().flat_map(|container| [container.image_ref, container.image_id]).collect();
        let mut required_names = BTreeSet::from_iter(self.runtime_health.borrow().sandbox_image.clone());
        for snapshot in self.pods.all().iter().filter(|snapshot| snapshot.stage == Stage::Live) {
            required_names.extend(snapshot.pod.images().cloned());
        }
        // Only the runtime knows what a short name stands for.
        for image in required_names {
            match runtime.image_status(cri::ImageSpec { image, ..Default::default() }).await {
                Ok(found) => used.extend(found.map(|image| image.id)),
                Err(error) if [tonic::Code::Unknown, tonic::Code::InvalidArgument].contains(&error.code) => {}
                Err(error) => return Err(error),
            }
        }

        records.retain(|id, _| images.iter().any(|image| image.id == *id));
        let unused = images.into_iter().filter_map(|image| {
            let record = records.entry(image.id.clone()).or_insert(ImageRecord { first_seen: now, last_used: None });
            if image.pinned || image.repo_digests.iter().chain([&image.id]).any(|name| used.contains(name)) {
                record.last_used = Some(now);
                return None;
            }
            Some(UnusedImage { id: image.id, size: image.size.try_into().unwrap_or(0), record: *record })
        });
        Ok(unused.collect())
    }
}

/// Returns the bytes to free: none below the high threshold, and otherwise enough to reach the low one.
fn excess_bytes(disk: Availability, config: &KubeletConfig) -> i64 {
    let free_at = |percent_used: u32| disk.capacity / 100 * (100 - i64::from(percent_used));
    let is_high = disk.available < free_at(config.image_gc_high_threshold_percent);
    if is_high { free_at(config.image_gc_low_threshold_percent) - disk.available } else { 0 }
}

/// Returns the images in the order in which to remove them, each with the metric's `reason`.
fn images_to_remove(
    mut unused: Vec<UnusedImage>,
    config: &KubeletConfig,
    bytes_to_free: i64,
    now: Instant,
) -> Vec<(UnusedImage, &'static str)> {
    unused.retain(|image| now.duration_since(image.record.first_seen) >= config.image_minimum_gc_age.0);
    unused.sort_by_key(|image| (image.record.last_used, image.record.first_seen));
    let is_old = |UnusedImage { record, .. }: &UnusedImage| {
        let max_age = config.image_maximum_gc_age.0;
        !max_age.is_zero() && now.duration_since(record.last_used.unwrap_or(record.first_seen)) > max_age
    };
    let (old, rest): (Vec<_>, Vec<_>) = unused.into_iter().partition(is_old);
    let mut freed: i64 = old.iter().map(|image| image.size).sum();
    let for_space = rest.into_iter().take_while(|image| {
        let before = freed;
        freed += image.size;
        before < bytes_to_free
    });
    old.into_iter().map(|image| (image, "age")).chain(for_space.map(|image| (image, "space"))).collect()
}

#[cfg(test)]
mod tests {
    use keelet_config::GoDuration;

    use super::*;

    #[test]
    fn collection_starts_above_the_high_threshold_and_aims_at_the_low() {
        let to_free =
            |flags, available| excess_bytes(Availability { available, capacity: 1000 }, &Config::sample(flags).kubelet);
        assert_eq!([to_free("", 150), to_free("", 149), to_free("--image-gc-high-threshold=100", 0)], [0, 51, 0]);
    }

    #[test]
    fn the_least_recently_used_go_first_and_the_young_stay() {
        let start = Instant::now();
        let mut config = Config::sample("").kubelet;
        let minute = |count: u64| start + Duration::from_secs(60 * count);
        let images = [("recent", 0, Some(50)), ("young", 59, None), ("never", 30, None), ("stale", 0, Some(10))];
        let images = images.map(|(id, seen, used)| UnusedImage {
            id: id.into(),
            size: 10,
            record: ImageRecord { first_seen: minute(seen), last_used: used.map(minute) },
        });
        let ids = |config: &KubeletConfig, bytes_to_free| {
            let images_to_remove = images_to_remove(images.to_vec(), config, bytes_to_free, minute(60));
            images_to_remove.into_iter().map(|(image, _)| image.id).collect::<Vec<_>>().join(" ")
        };
        assert_eq!(
            [0, 11, i64::MAX].map(|bytes_to_free| ids(&config, bytes_to_free)),
            ["", "never stale", "never stale recent"]
        );
        config.image_maximum_gc_age = GoDuration::seconds(40 * 60);
        assert_eq!([0, 11].map(|bytes_to_free| ids(&config, bytes_to_free)), ["stale", "stale never"]);
    }
}
