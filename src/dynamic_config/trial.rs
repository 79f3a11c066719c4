//! Whether a configuration has proved itself. Only what it can cause counts against it.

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
/// Fewer may be bad luck.
const FAILED_STARTS: u32 = 3;

#[derive(Debug, PartialEq)]
pub enum Verdict {
    /// To be judged again at this time, or when the node's state changes.
    Open(Option<Instant>),
    Passed,
    Failed(String),
}

/// What the node shows during a trial.
#[derive(Clone, Default)]
pub struct Evidence {
    pub is_ready: bool,
    pub pressure: Pressure,
    /// The outcome of [`start_a_sandbox`], once there is one.
    pub sandbox: Option<Result<(), String>>,
    /// Starts that ran out of time, where last-known-good would have waited longer.
    pub late_starts: u32,
}

pub struct Trial {
    duration: Duration,
    healthy_since: Option<Instant>,
    late_starts: u32,
}

impl Trial {
    pub fn new(duration: Duration) -> Self {
        Self { duration, healthy_since: None, late_starts: 0 }
    }

    /// Trouble that last-known-good would have as well proves nothing either way, so the time starts again after it.
    pub fn judge(&mut self, evidence: Evidence, now: Instant) -> Verdict {
        let Evidence { is_ready, pressure, sandbox, late_starts } = evidence;
        if let Some(Err(cause)) = sandbox {
            return Verdict::Failed(format!("no sandbox starts under it, and one does under last-known-good: {cause}"));
        }
        if late_starts >= FAILED_STARTS {
            return Verdict::Failed(format!("{late_starts} starts of pods took longer than its runtimeRequestTimeout"));
        }
        if std::mem::replace(&mut self.late_starts, late_starts) < late_starts {
            self.healthy_since = None;
        }
        if let Some(signal) = pressure.by_trial {
            let signal = json!(signal).to_string().replace('"', "");
            return Verdict::Failed(format!(
                "it puts the node under pressure on {signal}, and last-known-good does not"
            ));
        }
        if !is_ready || pressure.by_active {
            self.healthy_since = None;
            return Verdict::Open(None);
        }
        let end = *self.healthy_since.get_or_insert(now) + self.duration;
        match sandbox {
            _ if now < end => Verdict::Open(Some(end)),
            Some(_) => Verdict::Passed,
            None => Verdict::Open(None),
        }
    }
}

/// Goes on until a sandbox has started under the active configuration, or it is clear that only `fallback` can do that.
pub async fn start_a_sandbox(sandbox: &pod::TrialSandbox, active: &Config, fallback: &Config) -> Result<(), String> {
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
        if failures == FAILED_STARTS {
            return Err(error.to_string());
        }
    }
    Ok(())
}

/// Returns once the agent has had its time to start. That runs only while the runtime answers under `fallback`.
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
    use keelet_config::Signal;

    use super::*;

    fn seen(is_ready: bool, pressure: Pressure) -> Evidence {
        Evidence { is_ready, pressure, sandbox: Some(Ok(())), late_starts: 0 }
    }

    #[test]
    fn it_passes_only_once_a_sandbox_has_started_and_late_starts_count_against_it() {
        let mut trial = Trial::new(Duration::from_secs(600));
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let with = |sandbox, late_starts| Evidence { sandbox, late_starts, ..seen(true, Pressure::default()) };
        assert_eq!(trial.judge(with(None, 0), at(0)), Verdict::Open(Some(at(600))));
        assert_eq!(trial.judge(with(None, 0), at(700)), Verdict::Open(None));
        assert_eq!(trial.judge(with(Some(Ok(())), 1), at(700)), Verdict::Open(Some(at(1300))));
        assert_eq!(trial.judge(with(Some(Ok(())), 1), at(1300)), Verdict::Passed);
        for failed in [with(Some(Ok(())), 3), with(Some(Err("too slow".into())), 0)] {
            assert!(matches!(trial.judge(failed, at(1300)), Verdict::Failed(_)));
        }
    }

    #[test]
    fn only_unbroken_health_passes_and_only_its_own_pressure_fails() {
        let mut trial = Trial::new(Duration::from_secs(600));
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let calm = Pressure::default();
        let shared = Pressure { disk: true, by_active: true, ..calm };
        let relieved = Pressure { disk: true, ..calm };
        assert_eq!(trial.judge(seen(true, calm), at(0)), Verdict::Open(Some(at(600))));
        assert_eq!(trial.judge(seen(false, calm), at(599)), Verdict::Open(None));
        assert_eq!(trial.judge(seen(true, shared), at(9000)), Verdict::Open(None));
        assert_eq!(trial.judge(seen(true, relieved), at(9010)), Verdict::Open(Some(at(9610))));
        assert_eq!(trial.judge(seen(true, calm), at(9610)), Verdict::Passed);
        let own = Pressure { by_trial: Some(Signal::Memory), by_active: true, ..calm };
        assert!(
            matches!(trial.judge(seen(true, own), at(9610)), Verdict::Failed(cause) if cause.contains("memory.available"))
        );
    }
}
