//! Startup, liveness and readiness probes. A running container with probes has one task for all three.

pub mod handler;
mod request_target;
mod results;
mod schedule;

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use keelet_model::Probe;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use self::handler::{HandlerTarget, Outcome};
pub use self::results::{ProbeKind, ProbeResults, ProbeStatus};
use self::schedule::Schedule;
use crate::client::events::EventRecorder;
use crate::supervisor;

/// A probe that could not be carried out is tried this often, and then counts for nothing.
const TRIES: usize = 3;
/// A failure this soon after the start is no news, so it gets no event.
const QUIET_START: Duration = Duration::from_secs(1);

pub struct Prober {
    pub target: HandlerTarget,
    pub started_at: Timestamp,
    pub events: EventRecorder,
    pub labels: super::metrics::ProbeLabels,
    /// Cancelled when the pod is ending. Only readiness matters from then on.
    pub ending: CancellationToken,
    /// Told of each change of a verdict.
    pub listener: Arc<Notify>,
    pub results: watch::Sender<ProbeResults>,
}

/// Probes its container until it is dropped.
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
    pub fn spawn(self, has_started_before: bool) -> ProberHandle {
        let results = self.results.subscribe();
        let task = supervisor::spawn("prober", async move {
            if !has_started_before
                && self.ending.run_until_cancelled(self.repeat(ProbeKind::Startup)).await != Some(true)
            {
                return;
            }
            tokio::join!(
                self.ending.run_until_cancelled(self.repeat(ProbeKind::Liveness)),
                self.repeat(ProbeKind::Readiness)
            );
        });
        ProberHandle { results, _task: AbortOnDropHandle::new(task) }
    }

    /// Probes until a verdict is final, and returns it. A container passes a probe that it does not have.
    async fn repeat(&self, kind: ProbeKind) -> bool {
        let Some(probe) = kind.of(&self.target.container) else { return true };
        let began = Instant::now();
        let age_then = Duration::try_from(Timestamp::now().duration_since(self.started_at)).unwrap_or_default();
        let age = || age_then + began.elapsed();
        let mut schedule = Schedule::new(kind, probe, age());
        loop {
            sleep(schedule.next.saturating_sub(age())).await;
            let is_worth_telling = schedule.is_regular() && age() >= QUIET_START;
            let asked = Instant::now();
            let passed = self.once(kind, probe, is_worth_telling).await;
            self.labels.record(kind, passed, asked.elapsed());
            let Some(verdict) = schedule.record(passed, age()) else { continue };
            let is_new = self.results.send_if_modified(|results| {
                let slot = match kind {
                    ProbeKind::Startup => &mut results.started,
                    ProbeKind::Liveness => &mut results.alive,
                    ProbeKind::Readiness => &mut results.ready,
                };
                slot.replace(verdict) != Some(verdict)
            });
            if is_new {
                self.listener.notify_one();
            }
            if kind == ProbeKind::Startup || (kind == ProbeKind::Liveness && !verdict) {
                return verdict;
            }
        }
    }

    /// `None` if the probe could not be carried out.
    async fn once(&self, kind: ProbeKind, probe: &Probe, is_worth_telling: bool) -> Option<bool> {
        let mut outcome = Outcome::Passed;
        for _ in 0..TRIES {
            outcome = self.target.probe(probe).await;
            if !matches!(outcome, Outcome::Error(_)) {
                break;
            }
        }
        let (passed, reason, news) = match outcome {
            Outcome::Passed => return Some(true),
            Outcome::Doubtful(text) => (Some(true), "ProbeWarning", format!("warning: {text}")),
            Outcome::Failed(text) => (Some(false), "Unhealthy", format!("failed: {text}")),
            Outcome::Error(text) => (None, "Unhealthy", format!("errored and resulted in unknown state: {text}")),
        };
        if is_worth_telling || passed == Some(true) {
            self.events.warning(reason, format!("{kind:?} probe {}", self.target.objects.conceal(news)));
        }
        passed
    }
}
