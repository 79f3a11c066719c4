//! Whether a configuration has proved itself. Only what it can cause counts against it.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::config::Config;
use crate::cri::Runtime;
use crate::housekeeping::pressure::Pressure;

/// With the restart that follows, a rollback stays within a minute.
const START_TIMEOUT: Duration = Duration::from_secs(40);

#[derive(Debug, PartialEq)]
pub enum Verdict {
    /// To be judged again at this time, or when the node's state changes.
    Open(Option<Instant>),
    Passed,
    Failed(String),
}

pub struct Trial {
    duration: Duration,
    healthy_since: Option<Instant>,
}

impl Trial {
    pub fn new(duration: Duration) -> Self {
        Self { duration, healthy_since: None }
    }

    /// Trouble that last-known-good would have as well proves nothing either way, so the time starts again after it.
    pub fn judge(&mut self, is_ready: bool, pressure: Pressure, now: Instant) -> Verdict {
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
        if now >= end { Verdict::Passed } else { Verdict::Open(Some(end)) }
    }
}

/// Returns once the agent has had its time to start. That runs only while the runtime answers under `fallback`.
pub async fn start_is_overdue(fallback: Arc<Config>) -> String {
    let (runtime, mut since) = (Runtime::new(&fallback.kubelet), Instant::now());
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
    use super::*;
    use crate::config::Signal;

    #[test]
    fn only_unbroken_health_passes_and_only_its_own_pressure_fails() {
        let (mut trial, start) = (Trial::new(Duration::from_secs(600)), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        let calm = Pressure::default();
        let shared = Pressure { disk: true, by_active: true, ..calm };
        let relieved = Pressure { disk: true, ..calm };
        assert_eq!(trial.judge(true, calm, at(0)), Verdict::Open(Some(at(600))));
        assert_eq!(trial.judge(false, calm, at(599)), Verdict::Open(None));
        assert_eq!(trial.judge(true, shared, at(9000)), Verdict::Open(None));
        assert_eq!(trial.judge(true, relieved, at(9010)), Verdict::Open(Some(at(9610))));
        assert_eq!(trial.judge(true, calm, at(9610)), Verdict::Passed);
        let own = Pressure { by_trial: Some(Signal::Memory), by_active: true, ..calm };
        assert!(
            matches!(trial.judge(true, own, at(9610)), Verdict::Failed(cause) if cause.contains("memory.available"))
        );
    }
}
