//! Measures a pod's start as Kubernetes' service level indicator defines it.

use std::sync::{Mutex, Once};
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::PodStatus;
use keelet_host::lock;
use keelet_model::Pod;
use tokio::time::Instant;

use crate::pod::metrics;

/// The time during which at least one of a pod's containers has waited for an image.
#[derive(Default)]
pub struct PullTime(Mutex<Waits>);

#[derive(Default)]
struct Waits {
    count: usize,
    since: Option<Instant>,
    total: Duration,
}

/// The wait lasts until this is dropped.
pub struct PullTimer<'a>(&'a PullTime);

impl PullTime {
    pub fn measure(&self) -> PullTimer<'_> {
        let mut waits = lock(&self.0);
        waits.count += 1;
        waits.since.get_or_insert_with(Instant::now);
        PullTimer(self)
    }
}

impl Drop for PullTimer<'_> {
    fn drop(&mut self) {
        let mut waits = lock(&self.0.0);
        waits.count -= 1;
        if waits.count == 0 {
            let took = waits.since.take().map(|since| since.elapsed());
            waits.total += took.unwrap_or_default();
        }
    }
}

/// Records the start of a pod whose containers have all just started. A static pod has no time of creation.
pub fn record(pod: &Pod, status: &PodStatus, pull_time: &PullTime) {
    static FIRST_NETWORK_POD: Once = Once::new();
    let Some(created_at) = pod.meta.creation_timestamp else { return };
    let total = Timestamp::now().duration_since(created_at).as_secs_f64().max(0.0);
    let init_times = status.init_container_statuses.iter().flatten().filter_map(|container| {
        let ended = container.state.as_ref()?.terminated.as_ref()?;
        Some(ended.finished_at.as_ref()?.0.duration_since(ended.started_at.as_ref()?.0).as_secs_f64())
    });
    let indicator = (total - init_times.sum::<f64>() - lock(&pull_time.0).total.as_secs_f64()).max(0.0);
    metrics::START_TOTAL_DURATION.with(&[]).observe(total);
    metrics::START_SLI_DURATION.with(&[]).observe(indicator);
    if !pod.spec.host_network {
        FIRST_NETWORK_POD.call_once(|| metrics::FIRST_NETWORK_POD_START.with(&[]).set(indicator));
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn overlapping_pulls_count_once_and_gaps_not_at_all() {
        let second = Duration::from_secs(1);
        let pull_time = PullTime::default();
        let first = pull_time.measure();
        advance(second).await;
        let overlapping = pull_time.measure();
        drop(first);
        advance(second).await;
        drop(overlapping);
        advance(10 * second).await;
        let last = pull_time.measure();
        advance(second).await;
        drop(last);
        assert_eq!(lock(&pull_time.0).total, 3 * second);
    }
}
