//! Waits for a container or a sandbox to end. It watches the process where it can, and polls the runtime otherwise.

use std::collections::BTreeMap;
use std::time::Duration;

use keelet_host::process::Pidfd;
use serde::Deserialize;
use tokio::time::{Instant, sleep};

use super::Runtime;
use super::cri::{ContainerState, PodSandboxState};

/// The pid in a verbose status, where the runtime gives one.
pub fn pid_in(info: &BTreeMap<String, String>) -> Option<i32> {
    #[derive(Deserialize)]
    struct Info {
        pid: i32,
    }
    Some(serde_json::from_str::<Info>(info.get("info")?).ok()?.pid).filter(|pid| *pid > 0)
}

/// Returns once the runtime no longer reports the container as running.
pub async fn wait_for_container(runtime: &Runtime, id: &str, pid: Option<i32>) {
    let mut interval = PollInterval::after_exit_of(id, pid).await;
    loop {
        interval.wait().await;
        if let Ok(response) = runtime.container_status(id, false).await
            && response
                .and_then(|response| response.status)
                .is_none_or(|status| status.state() != ContainerState::ContainerRunning)
        {
            return;
        }
    }
}

/// Returns once the runtime no longer reports the sandbox as ready.
pub async fn wait_for_sandbox(runtime: &Runtime, id: &str, pid: Option<i32>) {
    // A sandbox without a process, as under CRI-O, ends with its containers or by a call. Their exits or the next relist
    // show that, so it is not polled.
    if pid.is_none() {
        return std::future::pending().await;
    }
    let mut interval = PollInterval::after_exit_of(id, pid).await;
    loop {
        interval.wait().await;
        if let Ok(response) = runtime.sandbox_status(id, false).await
            && response
                .and_then(|response| response.status)
                .is_none_or(|status| status.state() != PodSandboxState::SandboxReady)
        {
            return;
        }
    }
}

/// The runtime needs a moment to notice that a process has ended, so it is polled quickly at first. The polls slow to
/// one a second, which is the rate for a process that cannot be watched, as under Kata or gVisor.
struct PollInterval(Instant);

impl PollInterval {
    async fn after_exit_of(id: &str, pid: Option<i32>) -> Self {
        if let Some(process) = pid.and_then(|pid| Pidfd::of_container(pid, id)) {
            process.ended().await;
        }
        // Without a process, nothing says that an exit is near.
        let now = Instant::now();
        Self(if pid.is_some() { now } else { now.checked_sub(Duration::from_secs(1)).unwrap_or(now) })
    }

    async fn wait(&mut self) {
        sleep((self.0.elapsed() / 8).clamp(Duration::from_millis(3), Duration::from_secs(1))).await;
    }
}
