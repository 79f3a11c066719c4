//! The trial period, which decides whether a configuration becomes last-known-good. Only trouble that the
//! configuration itself can cause counts against it.

use std::sync::Arc;
use std::time::Duration;

use keelet_config::Config;
use serde_json::json;
use tokio::time::{Instant, sleep};
use tracing::warn;

use crate::eviction::pressure::Pressure;
use crate::flow_control::BackOff;
use crate::pod;
use crate::runtime::Runtime;

/// With the restart that follows, a rollback stays within a minute.
const START_TIMEOUT: Duration = Duration::from_secs(40);
/// This many failed starts end a trial. Fewer may be bad luck.
const MAX_FAILED_STARTS: u32 = 3;

/// The result of one evaluation.
#[derive(Debug, PartialEq)]
pub enum TrialOutcome {
    /// The trial has to be evaluated again at this time, or when the node's state changes.
    InProgress(Option<Instant>),
    Passed,
    Failed(String),
}

/// The outcome of [`test_sandbox`].
#[derive(Clone, Default)]
pub enum SandboxTest {
    #[default]
    Pending,
    Passed,
    /// A sandbox starts only under last-known-good. This holds the error under the configuration on trial.
    Failed(String),
}

/// What the node shows during a trial.
#[derive(Clone, Default)]
pub struct Observation {
    pub is_ready: bool,
    pub pressure: Pressure,
    pub sandbox: SandboxTest,
    /// Counts the starts that timed out where last-known-good would have waited longer.
    pub timed_out_starts: u32,
}

/// A trial passes once the node has been healthy for `duration` without a break, and a sandbox has started.
pub struct Trial {
    duration: Duration,
    healthy_since: Option<Instant>,
    timed_out_starts: u32,
}

impl Trial {
    pub fn new(duration: Duration) -> Self {
        Self { duration, healthy_since: None, timed_out_starts: 0 }
    }

    /// Evaluates the trial. Trouble that last-known-good would have as well proves nothing, so it only restarts the
    /// period.
    pub fn evaluate(&mut self, observation: Observation, now: Instant) -> TrialOutcome {
        let Observation { is_ready, pressure, sandbox, timed_out_starts } = observation;
        if let SandboxTest::Failed(cause) = sandbox {
            return TrialOutcome::Failed(format!(
                "no sandbox starts under it, and one does under last-known-good: {cause}"
            ));
        }
        if timed_out_starts >= MAX_FAILED_STARTS {
            return TrialOutcome::Failed(format!(
                "{timed_out_starts} starts of pods took longer than its runtimeRequestTimeout"
            ));
        }
        if timed_out_starts > self.timed_out_starts {
            self.healthy_since = None;
        }
        self.timed_out_starts = timed_out_starts;
        if let Some(signal) = pressure.signal_met_on_trial {
            let signal = json!(signal).to_string().replace('"', "");
            return TrialOutcome::Failed(format!(
                "it puts the node under pressure on {signal}, and last-known-good does not"
            ));
        }
        if !is_ready || pressure.is_active_threshold_met {
            self.healthy_since = None;
            return TrialOutcome::InProgress(None);
        }
        let end = *self.healthy_since.get_or_insert(now) + self.duration;
        match sandbox {
            _ if now < end => TrialOutcome::InProgress(Some(end)),
            SandboxTest::Passed => TrialOutcome::Passed,
            _ => TrialOutcome::InProgress(None),
        }
    }
}

/// Tries until a sandbox has started under `active`, or it is clear that one starts only under `fallback`.
pub async fn test_sandbox(sandbox: &pod::TrialSandbox, active: &Config, fallback: &Config) -> SandboxTest {
    let mut failures = 0;
    let mut back_off = BackOff::new(Duration::from_secs(1), Duration::from_secs(30));
    while let Err(error) = sandbox.run(&active.kubelet).await {
        if sandbox.run(&fallback.kubelet).await.is_ok() {
            failures += 1;
        } else {
            warn!(%error, "the trial waits until the node can start a sandbox");
            failures = 0;
            back_off.wait().await;
        }
        if failures == MAX_FAILED_STARTS {
            return SandboxTest::Failed(error.to_string());
        }
    }
    SandboxTest::Passed
}

/// Returns the cause for a rollback once the agent has had its time to start. That time counts only while the runtime
/// answers under `fallback`.
pub async fn start_is_overdue(fallback: Arc<Config>) -> String {
    let runtime = Runtime::new(&fallback.kubelet);
    let mut since = Instant::now();
    while since.elapsed() < START_TIMEOUT {
        sleep(Duration::from_secs(1)).await;
        if !matches!(&runtime, Ok(runtime) if runtime.version().await.is_ok()) {
            since = Instant::now();
        }
    }
    format!("keelet did not finish starting within {START_TIMEOUT:?}, though the container runtime answered")
}

#[cfg(test)]
mod tests {
    use keelet_config::EvictionSignal;

    use super::*;

    fn observed(is_ready: bool, pressure: Pressure) -> Observation {
        Observation { is_ready, pressure, sandbox: SandboxTest::Passed, timed_out_starts: 0 }
    }

    #[test]
    fn it_passes_only_once_a_sandbox_has_started_and_late_starts_count_against_it() {
        let mut trial = Trial::new(Duration::from_secs(600));
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let with = |sandbox, timed_out_starts| Observation {
            sandbox,
            timed_out_starts,
            ..observed(true, Pressure::default())
        };
        assert_eq!(trial.evaluate(with(SandboxTest::Pending, 0), at(0)), TrialOutcome::InProgress(Some(at(600))));
        assert_eq!(trial.evaluate(with(SandboxTest::Pending, 0), at(700)), TrialOutcome::InProgress(None));
        assert_eq!(trial.evaluate(with(SandboxTest::Passed, 1), at(700)), TrialOutcome::InProgress(Some(at(1300))));
        assert_eq!(trial.evaluate(with(SandboxTest::Passed, 1), at(1300)), TrialOutcome::Passed);
        for failed in [with(SandboxTest::Passed, 3), with(SandboxTest::Failed("too slow".into()), 0)] {
            assert!(matches!(trial.evaluate(failed, at(1300)), TrialOutcome::Failed(_)));
        }
    }

    #[test]
    fn only_unbroken_health_passes_and_only_its_own_pressure_fails() {
        let mut trial = Trial::new(Duration::from_secs(600));
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let no_pressure = Pressure::default();
        let shared = Pressure { disk: true, is_active_threshold_met: true, ..no_pressure };
        let relieved = Pressure { disk: true, ..no_pressure };
        assert_eq!(trial.evaluate(observed(true, no_pressure), at(0)), TrialOutcome::InProgress(Some(at(600))));
        assert_eq!(trial.evaluate(observed(false, no_pressure), at(599)), TrialOutcome::InProgress(None));
        assert_eq!(trial.evaluate(observed(true, shared), at(9000)), TrialOutcome::InProgress(None));
        assert_eq!(trial.evaluate(observed(true, relieved), at(9010)), TrialOutcome::InProgress(Some(at(9610))));
        assert_eq!(trial.evaluate(observed(true, no_pressure), at(9610)), TrialOutcome::Passed);
        let own = Pressure {
            signal_met_on_trial: Some(EvictionSignal::Memory),
            is_active_threshold_met: true,
            ..no_pressure
        };
        let outcome = trial.evaluate(observed(true, own), at(9610));
        assert!(matches!(outcome, TrialOutcome::Failed(cause) if cause.contains("memory.available")));
    }
}
