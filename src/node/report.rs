//! The task that owns the Node's status. It writes when something has changed, and now and then regardless.

use std::net::IpAddr;
use std::time::Duration;

use jiff::Timestamp;
use keelet_model::{Node, NodeStatus};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::status::{Status, image_list};
use super::{Sources, registration};
use crate::client::Error;
use crate::flow_control::{BackOff, TokenBucket, jittered};

const IMAGE_PERIOD: Duration = Duration::from_secs(30);
/// So many changes by others are undone at once. After that, a quarrel goes at the pace of the status period.
const QUICK_REPAIRS: u32 = 5;

pub async fn run(
    sources: &Sources,
    mut node: watch::Receiver<Option<Node>>,
    mut lists: watch::Receiver<()>,
    mut own_ips: watch::Receiver<Vec<IpAddr>>,
) {
    let period = sources.config.kubelet.node_status_update_frequency.0;
    let mut runtime_health = sources.runtime_health.clone();
    let mut pressure = sources.pressure.clone();
    let mut volumes_in_use = sources.volumes.in_use.clone();
    let mut is_shutting_down = sources.is_shutting_down.clone();
    let mut devices = sources.devices.clone();
    let (image_sender, mut images) = watch::channel(json!([]));
    let report = async {
        let repairs = TokenBucket::new(period, QUICK_REPAIRS, Instant::now());
        let mut reporter = Reporter {
            sources,
            stored: None,
            last_watched: None,
            is_in_doubt: false,
            sent: None,
            heartbeat_due: Instant::now(),
            last_took: Duration::ZERO,
            repairs,
        };
        let mut back_off = BackOff::for_api();
        let mut told = None;
        loop {
            let is_listed = lists.borrow_and_update().has_changed();
            reporter.learn(node.borrow_and_update().as_ref(), is_listed);
            let ips = own_ips.borrow_and_update().clone();
            let image_list = images.borrow_and_update().clone();
            if let Err(error) = reporter.bring_up_to_date(&ips, &image_list).await {
                if told.as_ref() != Some(&error) {
                    warn!(%error, "cannot report the Node");
                }
                told = Some(error);
                back_off.wait().await;
                continue;
            }
            back_off = BackOff::for_api();
            told = None;
            tokio::select! {
                () = sleep(period) => {}
                Ok(()) = node.changed() => {}
                Ok(()) = lists.changed() => lists.mark_changed(),
                Ok(()) = own_ips.changed() => {}
                Ok(()) = images.changed() => {}
                Ok(()) = runtime_health.changed() => {}
                Ok(()) = pressure.changed() => {}
                Ok(()) = volumes_in_use.changed() => {}
                Ok(()) = is_shutting_down.changed() => {}
                Ok(()) = devices.changed() => {}
            }
        }
    };
    tokio::join!(report, list_images(sources, image_sender));
}

/// Apart from the report, which must go out also while the runtime hangs.
async fn list_images(sources: &Sources, list: watch::Sender<Value>) {
    loop {
        if let Ok(images) = sources.runtime.images().await {
            list.send_replace(image_list(images, sources.config.kubelet.node_status_max_images));
        }
        sleep(IMAGE_PERIOD).await;
    }
}

struct Reporter<'a> {
    sources: &'a Sources,
    /// The newest that the watch or a reply has shown. `None` until the Node is registered.
    stored: Option<Node>,
    /// The resource version that the watch last showed.
    last_watched: Option<u64>,
    /// Whether a list has contradicted `stored`, so that only a new read can tell which of them is the newer.
    is_in_doubt: bool,
    sent: Option<Status>,
    heartbeat_due: Instant,
    /// How long the last patch took.
    last_took: Duration,
    repairs: TokenBucket,
}

impl Reporter<'_> {
    /// The watch may lag behind the reply to a patch. The order of versions tells that only between two lists, because
    /// a restore of etcd brings older ones back.
    fn learn(&mut self, watched: Option<&Node>, is_listed: bool) {
        let Some(watched) = watched else {
            self.is_in_doubt = false;
            return;
        };
        let version = watched.meta.resource_version;
        let is_news = version != self.last_watched;
        self.last_watched = version;
        let Some(stored) = &mut self.stored else { return };
        if is_listed || (is_news && watched.meta.uid != stored.meta.uid) {
            self.is_in_doubt |= watched != stored;
        } else if is_news && version > stored.meta.resource_version {
            *stored = watched.clone();
        }
    }

    async fn bring_up_to_date(&mut self, own_ips: &[IpAddr], images: &Value) -> Result<(), Error> {
        let sources = self.sources;
        if self.is_in_doubt {
            let read = Some(sources.api.get(&sources.node_path()).await?);
            // A restore may also have undone the fields that are never read back.
            if read != self.stored {
                self.heartbeat_due = Instant::now();
            }
            self.stored = read;
            self.is_in_doubt = false;
        }
        let stored = match &self.stored {
            Some(node) => node.status.clone(),
            None => self.register(Status::new(sources, own_ips, images, &NodeStatus::default())).await?,
        };
        let status = Status::new(sources, own_ips, images, &stored);
        let now = Instant::now();
        let is_due = self.sent.as_ref() != Some(&status) || now >= self.heartbeat_due;
        if is_due || (status.differs_from(&stored) && self.repairs.try_take(now)) {
            let patch = json!({"status": status.to_patch(&stored, Timestamp::now())});
            let api = sources.api.for_heartbeat(self.last_took);
            let outcome = api.patch(&format!("{}/status", sources.node_path()), &patch).await;
            self.last_took = now.elapsed();
            self.stored = Some(outcome?);
            self.announce(status, &stored);
        }
        if let Some((sent, stored)) = self.sent.as_ref().zip(self.stored.as_ref()) {
            sources.volumes.answer(sent.volumes_in_use.as_ref(), &stored.status);
        }
        Ok(())
    }

    async fn register(&mut self, status: Status) -> Result<NodeStatus, Error> {
        let sources = self.sources;
        let blank = NodeStatus::default();
        let (node, is_new) = registration::register(sources, &status.to_json(&blank, Timestamp::now())).await?;
        info!(is_new, "registered the Node");
        let name = &sources.config.node_name;
        let boot = &sources.machine.boot_id;
        if is_new {
            self.announce(status, &blank);
        } else if !["", boot].contains(&node.status.node_info.boot_id.as_str()) {
            sources.events.warning("Rebooted", format!("Node {name} has been rebooted, boot id: {boot}"));
        }
        Ok(self.stored.insert(node).status.clone())
    }

    /// Takes note of a status that has replaced `before` in the API.
    fn announce(&mut self, status: Status, before: &NodeStatus) {
        let config = &self.sources.config;
        for changed in status.conditions.iter().filter(|condition| condition.unchanged_in(before).is_none()) {
            self.sources.record_status_event(changed.event);
        }
        self.sent = Some(status);
        self.heartbeat_due = Instant::now() + jittered(config.kubelet.node_status_report_frequency.0, 0.04);
    }
}
