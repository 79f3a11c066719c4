//! Being a systemd service: readiness, the watchdog and the journal. Without systemd, it all does nothing.

use std::time::Duration;

use sd_notify::NotifyState;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

const BEAT_PERIOD: Duration = Duration::from_secs(1);

/// The sign of progress. A loop that all pods depend on awaits [`Self::beat`] beside its work, so a stuck one gives none.
#[derive(Default)]
pub struct Watchdog(watch::Sender<Option<Instant>>);

impl Watchdog {
    pub async fn beat(&mut self) {
        let last = *self.0.borrow();
        if let Some(last) = last {
            sleep_until(last + BEAT_PERIOD).await;
        }
        self.0.send_replace(Some(Instant::now()));
    }

    /// Tells systemd and `on_ready` of the first beat, and feeds the watchdog with the later ones.
    pub fn relay<F: FnOnce()>(&self, on_ready: F) -> impl Future<Output = ()> + use<F> {
        let mut beats = self.0.subscribe();
        async move {
            if beats.changed().await.is_err() {
                return;
            }
            notify(&[NotifyState::Ready, NotifyState::Status("Running")]);
            on_ready();
            let mut microseconds = 0;
            while sd_notify::watchdog_enabled(false, &mut microseconds) && beats.changed().await.is_ok() {
                notify(&[NotifyState::Watchdog]);
                tokio::time::sleep(Duration::from_micros(microseconds) / 4).await;
                beats.mark_unchanged();
            }
        }
    }
}

/// What `systemctl status` shows while the service starts.
pub fn report_waiting(what: &str) {
    notify(&[NotifyState::Status(&format!("Waiting for {what}"))]);
}

pub fn report_stopping() {
    notify(&[NotifyState::Stopping]);
}

fn notify(states: &[NotifyState]) {
    // If systemd does not hear from us, it acts on that.
    sd_notify::notify(false, states).ok();
}

/// The variable is inherited, so it counts only if it names our standard error.
pub fn logs_to_journal() -> bool {
    let own = rustix::fs::fstat(std::io::stderr()).map(|stream| format!("{}:{}", stream.st_dev, stream.st_ino));
    own.is_ok_and(|own| std::env::var("JOURNAL_STREAM") == Ok(own))
}
