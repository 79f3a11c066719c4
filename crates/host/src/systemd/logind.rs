//! Delays a shutdown through systemd-logind.

use std::time::Duration;

use futures::{Stream, StreamExt};
use zbus::zvariant::DynamicType;
use zbus::{Connection, Message, MessageStream, OwnedFd, Variant};

use crate::{blocking, files};

/// This is the kubelet's file name, so that either agent replaces the other's file.
const DROP_IN: &str = "/etc/systemd/logind.conf.d/99-kubelet.conf";

const SERVICE: &str = "org.freedesktop.login1";
const PATH: &str = "/org/freedesktop/login1";
const MANAGER: &str = "org.freedesktop.login1.Manager";

/// A connection to logind over the system bus.
pub struct Logind(Connection);

/// An inhibitor lock. A shutdown waits until it is dropped, but no longer than [`Logind::inhibit_delay_max`].
pub struct Inhibitor(#[expect(dead_code, reason = "the lock is held for as long as this descriptor is open")] OwnedFd);

impl Logind {
    pub async fn connect() -> zbus::Result<Self> {
        Connection::system().await.map(Self)
    }

    async fn call(
        &self,
        interface: &str,
        method: &str,
        body: &(impl serde::Serialize + DynamicType),
    ) -> zbus::Result<Message> {
        self.0.call_method(Some(SERVICE), PATH, Some(interface), method, body).await
    }

    pub async fn inhibit(&self) -> zbus::Result<Inhibitor> {
        let arguments = ("shutdown", "kubelet", "The node's pods have to stop first", "delay");
        self.call(MANAGER, "Inhibit", &arguments).await?.body().deserialize().map(Inhibitor)
    }

    /// Returns a stream that yields true when a shutdown begins, and false when it is cancelled.
    pub async fn watch_shutdowns(&self) -> zbus::Result<impl Stream<Item = bool> + use<>> {
        let rule = format!("type='signal',sender='{SERVICE}',interface='{MANAGER}',member='PrepareForShutdown'");
        let signals = MessageStream::for_match_rule(rule.as_str(), &self.0, None).await?;
        // The bus checks the sender of a broadcast against the rule. It would also deliver a signal that any local user
        // addresses to keelet, so those are dropped.
        Ok(signals.filter_map(|signal| {
            let broadcast = signal.ok().filter(|signal| signal.header().destination().is_none());
            std::future::ready(broadcast.and_then(|signal| signal.body().deserialize().ok()))
        }))
    }

    /// Reads logind's `InhibitDelayMaxUSec`.
    pub async fn inhibit_delay_max(&self) -> zbus::Result<Duration> {
        let reply = self.call("org.freedesktop.DBus.Properties", "Get", &(MANAGER, "InhibitDelayMaxUSec")).await?;
        Ok(Duration::from_micros(reply.body().deserialize::<Variant>()?.try_into()?))
    }

    /// Sets `InhibitDelayMaxSec` and reloads logind. It takes effect a moment later, unless another file overrides it.
    pub async fn set_inhibit_delay_max(&self, delay: Duration) -> zbus::Result<()> {
        let text =
            format!("# Written by keelet for shutdownGracePeriod.\n[Login]\nInhibitDelayMaxSec={}\n", delay.as_secs());
        blocking(move || {
            files::make_parent_dirs(DROP_IN.as_ref(), 0o755)?;
            files::write_durably(DROP_IN.as_ref(), text.as_bytes(), 0o644)
        })
        .await?;
        let service = Some("org.freedesktop.systemd1");
        let manager = Some("org.freedesktop.systemd1.Manager");
        let reload_signal = ("systemd-logind.service", "all", rustix::process::Signal::HUP.as_raw());
        self.0.call_method(service, "/org/freedesktop/systemd1", manager, "KillUnit", &reload_signal).await.map(drop)
    }
}
