//! Feeds [`PodCleanup`] with events, and performs its effects.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::{OptionFuture, join};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep_until};

use super::actions::ActionRunner;
use super::cleanup::{CleanupEffect, CleanupEvent, PodCleanup};
use super::link::WorkerLink;
use crate::pod::worker_view::Stage;
use crate::transport::traces::Span;

/// Returns once nothing of the pod is left, and its source no longer has it.
pub async fn run(runner: &ActionRunner, link: &mut WorkerLink, late_removals: &Semaphore, logs_needed_until: Instant) {
    let mut machine = PodCleanup::Releasing;
    let unprepare = async {
        runner.unprepare_claims().await;
        link.view.send_if_modified(|view| {
            view.has_released_claims = true;
            runner.pod.uses_resource_claims()
        });
    };
    Span::of_pod("syncTerminatedPod", &runner.pod).around(Box::pin(join(unprepare, runner.release_resources()))).await;
    let mut permit = runner.pod.meta.deletion_timestamp.map(|_| late_removals.try_acquire());
    let mut event = CleanupEvent::Released { must_remove_first: matches!(permit, Some(Err(_))) };
    let mut removal = None;
    loop {
        let effects = machine.handle(event, &link.desired.borrow_and_update(), Instant::now());
        for effect in effects {
            match effect {
                CleanupEffect::Remove => {
                    removal =
                        Some(runner.remove_pod().map(move |()| CleanupEvent::Removed { logs_needed_until }).boxed())
                }
                CleanupEffect::RemoveLogs => {
                    removal = Some(runner.remove_logs().map(|()| CleanupEvent::LogsRemoved).boxed())
                }
                CleanupEffect::CancelRemoval => removal = None,
                CleanupEffect::Publish(stage) => link.view.send_modify(|view| {
                    view.stage = stage;
                    if stage == Stage::Removed {
                        view.running = Arc::default();
                    }
                }),
            }
        }
        if matches!(machine, PodCleanup::KeepingLogs { .. }) {
            drop(permit.take());
        }
        if machine == PodCleanup::Finished {
            return;
        }
        event = tokio::select! {
            Some(done) = OptionFuture::from(removal.as_mut()) => done,
            Some(()) = OptionFuture::from(machine.next_timer().map(sleep_until)) => CleanupEvent::InputsChanged,
            Ok(()) = link.desired.changed() => CleanupEvent::InputsChanged,
            else => return,
        };
        if !matches!(event, CleanupEvent::InputsChanged) {
            removal = None;
        }
    }
}
