//! The task that runs one container's probes on their schedules, and publishes their results.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use keelet_model::{Handler, Probe};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::handler::{HandlerTarget, ProbeOutcome};
use super::results::{ProbeKind, ProbeResults, ProbeStatus};
use super::schedule::Schedule;
use crate::client::events::EventRecorder;
use crate::client::events::WaitReason;
use crate::client::events::timeline::WaitGuard;
use crate::flow_control::time_to_next_tick;
use crate::pod::probe::metrics::ProbeLabels;
use crate::supervisor;

/// A probe that could not be carried out is attempted this often, and then counts towards no threshold.
const MAX_ATTEMPTS: usize = 3;
/// A failure this soon after the container's start is expected, so it gets no event.
const EVENT_DELAY: Duration = Duration::from_secs(1);

/// What the probes of one container need.
pub struct Prober {
    pub target: HandlerTarget,
    pub started_at: Timestamp,
    pub events: EventRecorder,
    pub labels: ProbeLabels,
    /// It is cancelled when the pod terminates. Only the readiness probe runs from then on.
    pub terminating: CancellationToken,
    /// It is notified whenever one of the results changes.
    pub result_changed: Arc<Notify>,
    pub results: watch::Sender<ProbeResults>,
}

/// The container is probed until this handle is dropped.
pub struct ProberHandle {
    results: watch::Receiver<ProbeResults>,
    _task: AbortOnDropHandle<()>,
}

impl ProberHandle {
    pub fn results(&self) -> ProbeResults {
        *self.results.borrow()
    }
}

impl Prober {
    /// Starts the task. `initial` is what holds until a probe has a result. A container that has started gets no startup
    /// probe.
    pub fn spawn(self, initial: ProbeStatus) -> ProberHandle {
        let results = self.results.subscribe();
        let task = supervisor::spawn("prober", async move {
            if !initial.started {
                let started = self.terminating.run_until_cancelled(self.run_worker(ProbeKind::Startup, true)).await;
                if started != Some(true) {
                    return;
                }
            }
            tokio::join!(
                self.terminating.run_until_cancelled(self.run_worker(ProbeKind::Liveness, false)),
                self.run_worker(ProbeKind::Readiness, !initial.ready)
            );
        });
        ProberHandle { results, _task: AbortOnDropHandle::new(task) }
    }

    /// Probes until a result is final, and returns it. A container passes a probe that it does not have.
    /// `is_awaited` says that the pod waits for this probe from the start.
    async fn run_worker(&self, kind: ProbeKind, is_awaited: bool) -> bool {
        let Some(probe) = kind.of(&self.target.container) else { return true };
        let began = Instant::now();
        let initial_age = Duration::try_from(Timestamp::now().duration_since(self.started_at)).unwrap_or_default();
        let age = || initial_age + began.elapsed();
        let mut schedule = Schedule::new(kind, probe, age());
        let mut wait = is_awaited.then(|| self.begin_wait(kind));
        loop {
            let due = |schedule: &Schedule| began + schedule.next.saturating_sub(initial_age);
            // Nobody waits for a probe that is passing. Periods are whole seconds, so it has to be moved only once.
            // Commands cost a process each, and stay spread out.
            if schedule.is_passing() && schedule.next > age() && !matches!(probe.handler, Handler::Exec { .. }) {
                schedule.postpone(time_to_next_tick(due(&schedule)));
            }
            sleep_until(due(&schedule)).await;
            let records_event = schedule.is_regular() && age() >= EVENT_DELAY;
            let attempted_at = Instant::now();
            // The attempt is boxed, so that a container which waits for its next one does not hold room for it.
            let (passed, failure) = Box::pin(self.probe_with_retries(kind, probe, records_event)).await;
            self.labels.record(kind, passed, attempted_at.elapsed());
            let result = schedule.record(passed, age());
            if result == Some(true) || self.terminating.is_cancelled() {
                wait = None;
            } else if result == Some(false) && wait.is_none() {
                wait = Some(self.begin_wait(kind));
            }
            wait.iter().for_each(|wait| wait.set_cause(failure.as_deref()));
            let Some(result) = result else { continue };
            let is_new = self.results.send_if_modified(|results| {
                let slot = match kind {
                    ProbeKind::Startup => &mut results.started,
                    ProbeKind::Liveness => &mut results.alive,
                    ProbeKind::Readiness => &mut results.ready,
                };
                let previous = slot.replace(result);
                previous != Some(result)
            });
            if is_new {
                self.result_changed.notify_one();
            }
            if kind == ProbeKind::Startup || (kind == ProbeKind::Liveness && !result) {
                return result;
            }
        }
    }

    fn begin_wait(&self, kind: ProbeKind) -> WaitGuard {
        let what = format!("the {} probe of {}", format!("{kind:?}").to_lowercase(), self.target.container.name);
        self.events.waiting_for(WaitReason::Probe, what)
    }

    /// Returns whether the probe has passed, or `None` if it could not be carried out; and what was wrong, if anything.
    async fn probe_with_retries(
        &self,
        kind: ProbeKind,
        probe: &Probe,
        records_event: bool,
    ) -> (Option<bool>, Option<String>) {
        let mut outcome = ProbeOutcome::Success;
        for _ in 0..MAX_ATTEMPTS {
            outcome = self.target.probe(probe).await;
            if !matches!(outcome, ProbeOutcome::Unknown(_)) {
                break;
            }
        }
        let (passed, reason, message) = match outcome {
            ProbeOutcome::Success => return (Some(true), None),
            ProbeOutcome::Warning(text) => (Some(true), "ProbeWarning", format!("warning: {text}")),
            ProbeOutcome::Failure(text) => (Some(false), "Unhealthy", format!("failed: {text}")),
            ProbeOutcome::Unknown(text) => {
                (None, "Unhealthy", format!("errored and resulted in unknown state: {text}"))
            }
        };
        let message = format!("{kind:?} probe {}", self.target.objects.redact(message));
        if records_event || passed == Some(true) {
            self.events.warning(reason, &message);
        }
        (passed, Some(message))
    }
}
