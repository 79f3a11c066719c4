//! Ends the pods in good order when the machine shuts down, while logind holds the shutdown back.

use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
use keelet_config::KubeletConfig;
use keelet_host::systemd::logind::Logind;
use keelet_model::{CRITICAL_PRIORITY, seconds};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::flow_control::BackOff;
use crate::pod::{Failure, PodSnapshot, PodStore, Stage};

const MESSAGE: &str = "Pod was terminated in response to imminent node shutdown.";

/// For the pods from this priority up to the next stage's.
#[derive(Debug, PartialEq)]
struct Turn {
    priority: i32,
    time: Duration,
}

/// Lowest priority first. None if a shutdown is not to be delayed.
fn turns(config: &KubeletConfig) -> Vec<Turn> {
    let by_priority = config.shutdown_grace_period_by_pod_priority.iter();
    let mut turns: Vec<_> =
        by_priority.map(|one| Turn { priority: one.priority, time: seconds(one.seconds) }).collect();
    let all = config.shutdown_grace_period.0;
    let critical = config.shutdown_grace_period_critical_pods.0;
    if turns.is_empty() && !all.is_zero() {
        turns = vec![
            Turn { priority: 0, time: all.saturating_sub(critical) },
            Turn { priority: CRITICAL_PRIORITY, time: critical },
        ];
    }
    turns.sort_by_key(|turn| turn.priority);
    turns
}

fn turn_of(priority: i32, turns: &[Turn]) -> usize {
    turns.iter().rposition(|turn| turn.priority <= priority).unwrap_or(0)
}

pub async fn run(config: &keelet_config::Config, pods: &PodStore, is_shutting_down: watch::Sender<bool>) {
    let turns = turns(&config.kubelet);
    let mut told = None;
    let mut back_off = BackOff::new(Duration::from_secs(1), Duration::from_secs(60));
    while !turns.is_empty() {
        let problem = stand_by(&turns, pods, &is_shutting_down)
            .await
            .map_or_else(|error| error.to_string(), |()| "the bus has closed".into());
        if told.as_ref() != Some(&problem) {
            warn!(problem, "cannot delay a shutdown through systemd-logind, so pods would not stop gracefully");
        }
        told = Some(problem);
        back_off.wait().await;
    }
}

async fn stand_by(turns: &[Turn], pods: &PodStore, is_shutting_down: &watch::Sender<bool>) -> zbus::Result<()> {
    let logind = Logind::connect().await?;
    ensure_delay(&logind, turns.iter().map(|turn| turn.time).sum()).await?;
    let mut shutdowns = std::pin::pin!(logind.shutdowns().await?);
    loop {
        let inhibitor = logind.inhibit().await?;
        info!("a shutdown will wait for the pods");
        while !shutdowns.next().await.ok_or(zbus::Error::InvalidReply)? {}
        info!("the node is shutting down");
        is_shutting_down.send_replace(true);
        end_pods(turns, pods).await;
        drop(inhibitor);
        match shutdowns.next().await {
            Some(_called_off) => is_shutting_down.send_replace(false),
            None => return Ok(()),
        };
    }
}

async fn ensure_delay(logind: &Logind, wanted: Duration) -> zbus::Result<()> {
    if logind.longest_delay().await? >= wanted {
        return Ok(());
    }
    logind.allow_delay(Duration::from_secs(wanted.as_secs_f64().ceil() as u64)).await?;
    for _ in 0..20 {
        sleep(Duration::from_millis(250)).await;
        if logind.longest_delay().await? >= wanted {
            return Ok(());
        }
    }
    warn!(?wanted, "another file in logind.conf.d keeps InhibitDelayMaxSec too low; a shutdown may cut pods off");
    Ok(())
}

async fn end_pods(turns: &[Turn], pods: &PodStore) {
    for (index, turn) in turns.iter().enumerate() {
        let is_due =
            |listing: &PodSnapshot| listing.stage == Stage::Live && turn_of(listing.pod.spec.priority, turns) == index;
        let due: Vec<PodSnapshot> = pods.all().into_iter().filter(is_due).collect();
        let failure =
            Failure { grace: Some(turn.time), disruption: Some(MESSAGE.into()), ..Failure::new("Terminated", MESSAGE) };
        // Controllers replace a pod as soon as its end is reported, so that is waited for too.
        let ends = due.iter().map(async |listing| {
            listing.end(failure.clone());
            tokio::join!(listing.reaches(Stage::Released), timeout(turn.time, listing.end_is_reported()))
        });
        drop(timeout(turn.time, join_all(ends.collect::<Vec<_>>())).await);
    }
}

#[cfg(test)]
mod tests {
    use keelet_model::document;

    use super::*;

    #[test]
    fn each_pod_has_its_turn() {
        let of = |yaml: &str| turns(&document::interpret(&document::parse(yaml.as_bytes()).unwrap()).unwrap().0);
        assert_eq!(of("maxPods: 1"), []);
        let two = of("{shutdownGracePeriod: 30s, shutdownGracePeriodCriticalPods: 10s}");
        assert_eq!(two.iter().map(|turn| turn.time.as_secs()).collect::<Vec<_>>(), [20, 10]);
        assert_eq!([-1, 0, 1000, CRITICAL_PRIORITY].map(|priority| turn_of(priority, &two)), [0, 0, 0, 1]);
        let listed =
            of("shutdownGracePeriodByPodPriority: [{priority: 100, shutdownGracePeriodSeconds: 5}, {priority: 7}]");
        assert_eq!([0, 99, 100].map(|priority| turn_of(priority, &listed)), [0, 0, 1]);
    }
}
