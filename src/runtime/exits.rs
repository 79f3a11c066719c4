//! Learning that a container or a sandbox has ended, without polling where that is possible.

use std::collections::BTreeMap;
use std::time::Duration;

use keelet_host::process::Process;
use serde::Deserialize;
use tokio::time::{Instant, sleep};

use super::Runtime;
use super::wire::{ContainerState, PodSandboxState};

/// The pid in a verbose status, where the runtime gives one.
pub fn pid_in(info: &BTreeMap<String, String>) -> Option<i32> {
    #[derive(Deserialize)]
    struct Info {
        pid: i32,
    }
    Some(serde_json::from_str::<Info>(info.get("info")?).ok()?.pid)
}

/// Returns once the runtime no longer reports the container as running.
pub async fn of_container(runtime: &Runtime, id: &str, pid: Option<i32>) {
    let mut pace = Pace::after_end_of(id, pid).await;
    loop {
        pace.wait().await;
        if let Ok(report) = runtime.container_status(id, false).await
            && report
                .and_then(|report| report.status)
                .is_none_or(|status| status.state() != ContainerState::ContainerRunning)
        {
            return;
        }
    }
}

/// Returns once the runtime no longer reports the sandbox as ready.
pub async fn of_sandbox(runtime: &Runtime, id: &str, pid: Option<i32>) {
    let mut pace = Pace::after_end_of(id, pid).await;
    loop {
        pace.wait().await;
        if let Ok(report) = runtime.sandbox_status(id, false).await
            && report
                .and_then(|report| report.status)
                .is_none_or(|status| status.state() != PodSandboxState::SandboxReady)
        {
            return;
        }
    }
}

/// The runtime needs a moment to note a process's end, so the questions come quickly at first.
/// They slow to one a second, which is the rate for a process that cannot be watched, as under Kata or gVisor.
struct Pace(Instant);

impl Pace {
    async fn after_end_of(id: &str, pid: Option<i32>) -> Self {
        if let Some(process) = pid.and_then(|pid| Process::of_container(pid, id)) {
            process.ended().await;
        }
        Self(Instant::now())
    }

    async fn wait(&mut self) {
        sleep((self.0.elapsed() / 8).clamp(Duration::from_millis(3), Duration::from_secs(1))).await;
    }
}
