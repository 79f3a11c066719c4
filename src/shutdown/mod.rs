//! Graceful node shutdown: stops the pods in order of priority while an inhibitor lock of systemd-logind delays the
//! shutdown.

mod times;

use std::path::Path;
use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
use jiff::Timestamp;
use keelet_config::KubeletConfig;
use keelet_host::systemd::logind::Logind;
use keelet_model::{SYSTEM_CRITICAL_PRIORITY, seconds};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::info;

use self::times::ShutdownTimes;
use crate::flow_control::BackOff;
use crate::pod::{Failure, PodSnapshot, PodStore, Stage};
use crate::problems::Problem;

const LOGIND: &str = "systemd-logind";

const SHUTDOWN_MESSAGE: &str = "Pod was terminated in response to imminent node shutdown.";

/// The pods from this priority up to the next group's, which are stopped together.
#[derive(Debug, PartialEq)]
struct PriorityGroup {
    priority: i32,
    grace_period: Duration,
}

/// Returns the groups, lowest priority first. There are none if graceful shutdown is off.
fn priority_groups(config: &KubeletConfig) -> Vec<PriorityGroup> {
    let by_priority = config.shutdown_grace_period_by_pod_priority.iter();
    let mut groups: Vec<_> = by_priority
        .map(|entry| PriorityGroup { priority: entry.priority, grace_period: seconds(entry.seconds) })
        .collect();
    let all = config.shutdown_grace_period.0;
    let critical = config.shutdown_grace_period_critical_pods.0;
    if groups.is_empty() && !all.is_zero() {
        groups = vec![
            PriorityGroup { priority: 0, grace_period: all.saturating_sub(critical) },
            PriorityGroup { priority: SYSTEM_CRITICAL_PRIORITY, grace_period: critical },
        ];
    }
    groups.sort_by_key(|group| group.priority);
    groups
}

/// Returns the group of a pod's priority. A priority below all groups belongs to the first.
fn group_index(priority: i32, groups: &[PriorityGroup]) -> usize {
    groups.iter().rposition(|group| group.priority <= priority).unwrap_or(0)
}

/// Handles shutdowns for as long as keelet runs, and reconnects to logind after a failure. It returns at once if
/// graceful shutdown is off.
pub async fn run(config: &keelet_config::Config, pods: &PodStore, is_shutting_down: watch::Sender<bool>) {
    ShutdownTimes::publish_stored(&config.paths.root);
    let groups = priority_groups(&config.kubelet);
    let mut back_off = BackOff::new(Duration::from_secs(1), Duration::from_secs(60));
    while !groups.is_empty() {
        let problem = handle_shutdowns(&groups, &config.paths.root, pods, &is_shutting_down)
            .await
            .map_or_else(|error| error.to_string(), |()| "the bus has closed".into());
        Problem::GracefulShutdownOff.report(LOGIND, problem);
        back_off.wait().await;
    }
}

/// Holds the inhibitor lock, and releases it once a shutdown has stopped the pods. It returns when the bus closes.
async fn handle_shutdowns(
    groups: &[PriorityGroup],
    root_dir: &Path,
    pods: &PodStore,
    is_shutting_down: &watch::Sender<bool>,
) -> zbus::Result<()> {
    let logind = Logind::connect().await?;
    ensure_inhibit_delay(&logind, groups.iter().map(|group| group.grace_period).sum()).await?;
    let mut shutdowns = std::pin::pin!(logind.watch_shutdowns().await?);
    loop {
        let inhibitor = logind.inhibit().await?;
        Problem::GracefulShutdownOff.clear(LOGIND);
        info!("a shutdown will wait for the pods");
        // The signal is `true` when a shutdown begins, and `false` when one is cancelled.
        while !shutdowns.next().await.ok_or(zbus::Error::InvalidReply)? {}
        info!("the node is shutting down");
        is_shutting_down.send_replace(true);
        let times = ShutdownTimes { start_time: Timestamp::now(), ..ShutdownTimes::default() };
        tokio::join!(times.store(root_dir), stop_pods(groups, pods));
        ShutdownTimes { end_time: Timestamp::now(), ..times }.store(root_dir).await;
        drop(inhibitor);
        match shutdowns.next().await {
            Some(_cancelled) => is_shutting_down.send_replace(false),
            None => return Ok(()),
        };
    }
}

/// Raises logind's `InhibitDelayMaxSec` to `wanted` if it is lower, and waits for that to take effect.
async fn ensure_inhibit_delay(logind: &Logind, wanted: Duration) -> zbus::Result<()> {
    if logind.inhibit_delay_max().await? >= wanted {
        return Ok(());
    }
    logind.set_inhibit_delay_max(Duration::from_secs(wanted.as_secs_f64().ceil() as u64)).await?;
    for _ in 0..20 {
        sleep(Duration::from_millis(250)).await;
        if logind.inhibit_delay_max().await? >= wanted {
            return Ok(());
        }
    }
    Problem::GracefulShutdownOff.report("InhibitDelayMaxSec", format!("another file keeps it below {wanted:?}"));
    Ok(())
}

/// Stops one group after another, and waits for each no longer than its grace period.
async fn stop_pods(groups: &[PriorityGroup], pods: &PodStore) {
    for (index, group) in groups.iter().enumerate() {
        let is_due = |snapshot: &PodSnapshot| {
            snapshot.stage == Stage::Live && group_index(snapshot.pod.spec.priority, groups) == index
        };
        let due: Vec<PodSnapshot> = pods.all().into_iter().filter(is_due).collect();
        let failure = Failure {
            grace: Some(group.grace_period),
            disruption: Some(SHUTDOWN_MESSAGE.into()),
            ..Failure::new("Terminated", SHUTDOWN_MESSAGE)
        };
        // The final status is awaited too, because controllers replace a pod as soon as it is reported.
        let ends = due.iter().map(async |snapshot| {
            snapshot.evict(failure.clone());
            tokio::join!(
                snapshot.wait_for_stage(Stage::Released),
                timeout(group.grace_period, snapshot.wait_for_terminal_status_in_api())
            )
        });
        drop(timeout(group.grace_period, join_all(ends.collect::<Vec<_>>())).await);
    }
}

#[cfg(test)]
mod tests {
    use keelet_model::document;

    use super::*;

    #[test]
    fn pods_are_grouped_by_priority() {
        let of =
            |yaml: &str| priority_groups(&document::deserialize(&document::parse(yaml.as_bytes()).unwrap()).unwrap());
        assert_eq!(of("maxPods: 1"), []);
        let two = of("{shutdownGracePeriod: 30s, shutdownGracePeriodCriticalPods: 10s}");
        assert_eq!(two.iter().map(|group| group.grace_period.as_secs()).collect::<Vec<_>>(), [20, 10]);
        assert_eq!([-1, 0, 1000, SYSTEM_CRITICAL_PRIORITY].map(|priority| group_index(priority, &two)), [0, 0, 0, 1]);
        let listed =
            of("shutdownGracePeriodByPodPriority: [{priority: 100, shutdownGracePeriodSeconds: 5}, {priority: 7}]");
        assert_eq!([0, 99, 100].map(|priority| group_index(priority, &listed)), [0, 0, 1]);
    }
}
