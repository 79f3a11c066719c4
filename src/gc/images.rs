//! Removes images that nothing uses: the least recently used when their disk fills, and all past a maximum age.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use keelet_config::{Config, KubeletConfig};
use keelet_host::machine::Supply;
use keelet_host::{blocking, machine};
use prometheus::IntCounterVec;
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use crate::client::events::EventRecorder;
use crate::images::Images;
use crate::pod::{PodStore, Stage};
use crate::runtime::{Health, Runtime, wire};
use crate::{metrics, runtime};

const PERIOD: Duration = Duration::from_secs(300);

static REMOVED: LazyLock<IntCounterVec> =
    LazyLock::new(|| metrics::counter("kubelet_image_garbage_collected_total", "Removed images", &["reason"]));

pub struct Collector {
    runtime: Runtime,
    runtime_health: watch::Receiver<Health>,
    images: Arc<Images>,
    events: EventRecorder,
    pods: PodStore,
    last_known_good: watch::Receiver<Arc<Config>>,
    /// By image id. The lock also keeps two collections apart.
    records: Mutex<BTreeMap<String, Record>>,
}

#[derive(Clone, Copy)]
struct Record {
    first_seen: Instant,
    last_used: Option<Instant>,
}

#[derive(Clone)]
struct Unused {
    id: String,
    size: i64,
    record: Record,
}

impl Collector {
    pub fn new(
        runtime: Runtime,
        runtime_health: watch::Receiver<Health>,
        images: Arc<Images>,
        events: EventRecorder,
        pods: PodStore,
        last_known_good: watch::Receiver<Arc<Config>>,
    ) -> Arc<Self> {
        Arc::new(Self { runtime, runtime_health, images, events, pods, last_known_good, records: Mutex::default() })
    }

    pub async fn run(&self) {
        self.pods.complete().await;
        loop {
            let config = self.last_known_good.borrow().clone();
            if let Err(problem) = self.keep_within(&config.kubelet).await {
                self.events.warning("ImageGCFailed", problem);
            }
            self.images.prune_records().await;
            // A short minimum age would mean little if nobody looked.
            sleep(PERIOD.min(config.kubelet.image_minimum_gc_age.0 * 5 / 2).max(Duration::from_secs(1))).await;
        }
    }

    /// For a disk that is short enough to evict pods.
    pub async fn remove_unused(&self) {
        let config = self.last_known_good.borrow().clone();
        if let Err(error) = self.collect(&config.kubelet, i64::MAX).await {
            warn!(%error, "cannot remove unused images");
        }
    }

    async fn keep_within(&self, config: &KubeletConfig) -> Result<(), String> {
        let path = self.runtime.image_store().await.map_err(|error| error.to_string())?.images;
        let disk = blocking(move || machine::filesystem(&path)).await.map_err(|error| error.to_string())?;
        let excess = excess(disk.bytes, config);
        match self.collect(config, excess).await.map_err(|error| error.to_string())? {
            freed if freed < excess => Err(format!(
                "the images' disk is over {}% full, and unused images made up only {freed} of the {excess} bytes to free",
                config.image_gc_high_threshold_percent
            )),
            _ => Ok(()),
        }
    }

    /// Returns the bytes that it has freed.
    async fn collect(&self, config: &KubeletConfig, wanted: i64) -> Result<i64, runtime::Error> {
        let mut records = self.records.lock().await;
        let mut freed = 0;
        for (image, reason) in doomed(self.unused(&mut records).await?, config, wanted, Instant::now()) {
            // Removing takes a while, in which a pod may have come to need the next one.
            if freed > 0 && self.unused(&mut records).await?.iter().all(|still| still.id != image.id) {
                continue;
            }
            match self.runtime.remove_image(&image.id).await {
                Ok(()) => {
                    info!(image.id, image.size, reason, "removed an unused image");
                    REMOVED.with_label_values(&[reason]).inc();
                    freed += image.size;
                }
                Err(error) => warn!(image.id, %error, "cannot remove an unused image"),
            }
        }
        Ok(freed)
    }

    /// An image is in use if a container was made from it, a pod is going to need it, or the runtime itself does.
    async fn unused(&self, records: &mut BTreeMap<String, Record>) -> Result<Vec<Unused>, runtime::Error> {
        let runtime = &self.runtime;
        let now = Instant::now();
        let images = runtime.images().await?;
        let containers = runtime.list_containers(None).await?;
        let mut used: BTreeSet<String> = containers.into_iter().flat_map(|one| [one.image_ref, one.image_id]).collect();
        let mut named = BTreeSet::from_iter(self.runtime_health.borrow().sandbox_image.clone());
        for listing in self.pods.all().iter().filter(|listing| listing.stage == Stage::Live) {
            named.extend(listing.pod.containers().map(|(_, container)| container.image.clone()));
        }
        // Only the runtime knows what a short name stands for.
        for image in named {
            match runtime.image_status(wire::ImageSpec { image, ..Default::default() }).await {
                Ok(found) => used.extend(found.map(|image| image.id)),
                Err(error) if [tonic::Code::Unknown, tonic::Code::InvalidArgument].contains(&error.code) => {}
                Err(error) => return Err(error),
            }
        }

        records.retain(|id, _| images.iter().any(|image| image.id == *id));
        let unused = images.into_iter().filter_map(|image| {
            let record = records.entry(image.id.clone()).or_insert(Record { first_seen: now, last_used: None });
            if image.pinned || image.repo_digests.iter().chain([&image.id]).any(|name| used.contains(name)) {
                record.last_used = Some(now);
                return None;
            }
            Some(Unused { id: image.id, size: image.size.try_into().unwrap_or(0), record: *record })
        });
        Ok(unused.collect())
    }
}

/// The bytes to free: none below the high threshold, and above it, down to the low one.
fn excess(disk: Supply, config: &KubeletConfig) -> i64 {
    let free_at = |percent_used: u32| disk.capacity / 100 * (100 - i64::from(percent_used));
    let is_high = disk.available < free_at(config.image_gc_high_threshold_percent);
    if is_high { free_at(config.image_gc_low_threshold_percent) - disk.available } else { 0 }
}

/// Each with the reason.
fn doomed(mut unused: Vec<Unused>, config: &KubeletConfig, wanted: i64, now: Instant) -> Vec<(Unused, &'static str)> {
    unused.retain(|image| now.duration_since(image.record.first_seen) >= config.image_minimum_gc_age.0);
    unused.sort_by_key(|image| (image.record.last_used, image.record.first_seen));
    let is_old = |Unused { record, .. }: &Unused| {
        let max_age = config.image_maximum_gc_age.0;
        !max_age.is_zero() && now.duration_since(record.last_used.unwrap_or(record.first_seen)) > max_age
    };
    let (old, rest): (Vec<_>, Vec<_>) = unused.into_iter().partition(is_old);
    let mut freed: i64 = old.iter().map(|image| image.size).sum();
    let for_space = rest.into_iter().take_while(|image| {
        let before = freed;
        freed += image.size;
        before < wanted
    });
    old.into_iter().map(|image| (image, "age")).chain(for_space.map(|image| (image, "space"))).collect()
}

#[cfg(test)]
mod tests {
    use keelet_config::GoDuration;

    use super::*;

    #[test]
    fn collection_starts_above_the_high_threshold_and_aims_at_the_low() {
        let to_free = |flags, available| excess(Supply { available, capacity: 1000 }, &Config::sample(flags).kubelet);
        assert_eq!([to_free("", 150), to_free("", 149), to_free("--image-gc-high-threshold=100", 0)], [0, 51, 0]);
    }

    #[test]
    fn the_least_recently_used_go_first_and_the_young_stay() {
        let start = Instant::now();
        let mut config = Config::sample("").kubelet;
        let minute = |count: u64| start + Duration::from_secs(60 * count);
        let images = [("recent", 0, Some(50)), ("young", 59, None), ("never", 30, None), ("stale", 0, Some(10))];
        let images = images.map(|(id, seen, used)| Unused {
            id: id.into(),
            size: 10,
            record: Record { first_seen: minute(seen), last_used: used.map(minute) },
        });
        let ids = |config: &KubeletConfig, wanted| {
            let doomed = doomed(images.to_vec(), config, wanted, minute(60));
            doomed.into_iter().map(|(image, _)| image.id).collect::<Vec<_>>().join(" ")
        };
        assert_eq!([0, 11, i64::MAX].map(|wanted| ids(&config, wanted)), ["", "never stale", "never stale recent"]);
        config.image_maximum_gc_age = GoDuration::seconds(40 * 60);
        assert_eq!([0, 11].map(|wanted| ids(&config, wanted)), ["stale", "stale never"]);
    }
}
