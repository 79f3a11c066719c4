//! Reports readiness and liveness to systemd, and detects the journal. Without systemd, nothing is reported.

use std::time::Duration;

use sd_notify::NotifyState;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

const HEARTBEAT_PERIOD: Duration = Duration::from_secs(1);

/// Feeds systemd's watchdog. A loop that all pods depend on awaits [`Self::beat`] beside its work, so the heartbeats
/// stop if that loop is stuck.
#[derive(Default)]
pub struct Watchdog(watch::Sender<Option<Instant>>);

impl Watchdog {
    /// Waits until the next heartbeat is due, and records it.
    pub async fn beat(&mut self) {
        let last = *self.0.borrow();
        if let Some(last) = last {
            sleep_until(last + HEARTBEAT_PERIOD).await;
        }
        self.0.send_replace(Some(Instant::now()));
    }

    /// Reports readiness to systemd and to `on_ready` at the first heartbeat, and feeds the watchdog with the later
    /// ones.
    pub fn relay<F: FnOnce()>(&self, on_ready: F) -> impl Future<Output = ()> + use<F> {
        let mut heartbeats = self.0.subscribe();
        async move {
            if heartbeats.changed().await.is_err() {
                return;
            }
            notify(&[NotifyState::Ready, NotifyState::Status("Running")]);
            on_ready();
            let mut microseconds = 0;
            while sd_notify::watchdog_enabled(false, &mut microseconds) && heartbeats.changed().await.is_ok() {
                notify(&[NotifyState::Watchdog]);
                tokio::time::sleep(Duration::from_micros(microseconds) / 4).await;
                heartbeats.mark_unchanged();
            }
        }
    }
}

/// Sets the text that `systemctl status` shows while the service starts.
pub fn report_waiting(what: &str) {
    notify(&[NotifyState::Status(&format!("Waiting for {what}"))]);
}

pub fn report_stopping() {
    notify(&[NotifyState::Stopping]);
}

fn notify(states: &[NotifyState]) {
    // A failure needs no handling here, because systemd acts by itself on a missing notification.
    sd_notify::notify(false, states).ok();
}

/// Whether standard error goes to the journal. `JOURNAL_STREAM` may be inherited, so it has to name that very stream.
pub fn logs_to_journal() -> bool {
    let own = rustix::fs::fstat(std::io::stderr()).map(|stream| format!("{}:{}", stream.st_dev, stream.st_ino));
    own.is_ok_and(|own| std::env::var("JOURNAL_STREAM") == Ok(own))
}
