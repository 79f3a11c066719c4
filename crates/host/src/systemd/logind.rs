//! Delaying a shutdown, through systemd-logind.

use std::path::Path;
use std::time::Duration;

use futures::{Stream, StreamExt};
use zbus::zvariant::DynamicType;
use zbus::{Connection, Message, MessageStream, OwnedFd, Variant};

use crate::{blocking, files};

/// Upstream's name, so that either agent replaces the other's file.
const DROP_IN: &str = "/etc/systemd/logind.conf.d/99-kubelet.conf";

const SERVICE: &str = "org.freedesktop.login1";
const PATH: &str = "/org/freedesktop/login1";
const MANAGER: &str = "org.freedesktop.login1.Manager";

pub struct Logind(Connection);

/// A shutdown waits until this is dropped, or for [`Logind::longest_delay`].
pub struct Inhibitor(#[expect(dead_code, reason = "closing it is what counts")] OwnedFd);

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
        let terms = ("shutdown", "kubelet", "The node's pods have to stop first", "delay");
        self.call(MANAGER, "Inhibit", &terms).await?.body().deserialize().map(Inhibitor)
    }

    /// True when a shutdown begins, and false when it is called off.
    pub async fn shutdowns(&self) -> zbus::Result<impl Stream<Item = bool> + use<>> {
        let rule = format!("type='signal',sender='{SERVICE}',interface='{MANAGER}',member='PrepareForShutdown'");
        let signals = MessageStream::for_match_rule(rule.as_str(), &self.0, None).await?;
        // The bus holds a broadcast to the rule's sender, but would deliver what any local user addresses to us.
        Ok(signals.filter_map(|signal| {
            let broadcast = signal.ok().filter(|signal| signal.header().destination().is_none());
            std::future::ready(broadcast.and_then(|signal| signal.body().deserialize().ok()))
        }))
    }

    pub async fn longest_delay(&self) -> zbus::Result<Duration> {
        let reply = self.call("org.freedesktop.DBus.Properties", "Get", &(MANAGER, "InhibitDelayMaxUSec")).await?;
        Ok(Duration::from_micros(reply.body().deserialize::<Variant>()?.try_into()?))
    }

    /// It takes effect a moment later, unless another file overrides ours.
    pub async fn allow_delay(&self, delay: Duration) -> zbus::Result<()> {
        let text =
            format!("# Written by keelet for shutdownGracePeriod.\n[Login]\nInhibitDelayMaxSec={}\n", delay.as_secs());
        blocking(move || {
            files::make_dirs(&Path::new(DROP_IN).with_file_name(""), 0o755)?;
            files::write_durably(DROP_IN.as_ref(), text.as_bytes(), 0o644)
        })
        .await?;
        let service = Some("org.freedesktop.systemd1");
        let manager = Some("org.freedesktop.systemd1.Manager");
        let hang_up = ("systemd-logind.service", "all", rustix::process::Signal::HUP.as_raw());
        self.0.call_method(service, "/org/freedesktop/systemd1", manager, "KillUnit", &hang_up).await.map(drop)
    }
}
