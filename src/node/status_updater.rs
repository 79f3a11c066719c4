//! The task that owns the Node's status. It writes on each change, and at least once in `nodeStatusReportFrequency`.

use std::net::IpAddr;
use std::time::Duration;

use jiff::Timestamp;
use keelet_model::{Node, NodeStatus};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tracing::info;

use super::context::{NodeContext, record_status_event};
use super::registration;
use super::startup_metrics::NodeStartup;
use super::status::Status;
use crate::client::Error;
use crate::flow_control::{BackOff, TokenBucket, jittered};
use crate::problems::Problem;
use crate::volume::VolumesInUse;

/// This many changes by others to the node's fields are undone at once. After that, one is undone in each
/// `nodeStatusUpdateFrequency`, so that two writers cannot fight at full speed.
const REPAIR_BURST: u32 = 5;

/// The inputs of the status that other tasks of this folder publish.
pub struct Inputs {
    /// The Node, if it is known to exist now. The registration then need not read it.
    pub found_at_start: Option<Node>,
    pub node: watch::Receiver<Option<Node>>,
    /// Changes whenever `node` has come from a list instead of a watch event.
    pub lists: watch::Receiver<()>,
    pub host_ips: watch::Receiver<Vec<IpAddr>>,
    pub images: watch::Receiver<Value>,
}

/// Never returns. After each sync, `on_synced` gets the `volumesInUse` that were last sent, and a stored status that
/// is at least as new as that write.
pub async fn run(context: &NodeContext, inputs: Inputs, on_synced: impl Fn(Option<&VolumesInUse>, &NodeStatus)) {
    let Inputs { found_at_start, mut node, mut lists, mut host_ips, mut images } = inputs;
    let period = context.config.kubelet.node_status_update_frequency.0;
    let mut runtime_health = context.runtime_health.clone();
    let mut pressure = context.pressure.clone();
    let mut volumes_in_use = context.volumes_in_use.clone();
    let mut is_shutting_down = context.is_shutting_down.clone();
    let mut devices = context.devices.clone();
    let mut updater = StatusUpdater {
        context,
        stored: None,
        found_at_start,
        last_watched: None,
        needs_read: false,
        sent: None,
        report_due: Instant::now(),
        last_duration: Duration::ZERO,
        startup: NodeStartup::new(context.machine.booted_at),
        repairs: TokenBucket::new(period, REPAIR_BURST, Instant::now()),
    };
    let mut back_off = BackOff::for_api();
    loop {
        let is_listed = lists.borrow_and_update().has_changed();
        updater.observe(node.borrow_and_update().as_ref(), is_listed);
        let ips = host_ips.borrow_and_update().clone();
        let image_list = images.borrow_and_update().clone();
        if let Err(error) = updater.sync(&ips, &image_list).await {
            Problem::NodeNotReported.report("", error);
            back_off.wait().await;
            continue;
        }
        if let Some((sent, stored)) = updater.sent.as_ref().zip(updater.stored.as_ref()) {
            on_synced(sent.volumes_in_use.as_ref(), &stored.status);
        }
        back_off.reset();
        Problem::NodeNotReported.clear("");
        tokio::select! {
            () = sleep(period) => {}
            Ok(()) = node.changed() => {}
            // Waiting marks the change as seen, but the top of the loop has yet to read it.
            Ok(()) = lists.changed() => lists.mark_changed(),
            Ok(()) = host_ips.changed() => {}
            Ok(()) = images.changed() => {}
            Ok(()) = runtime_health.changed() => {}
            Ok(()) = pressure.changed() => {}
            Ok(()) = volumes_in_use.changed() => {}
            Ok(()) = is_shutting_down.changed() => {}
            Ok(()) = devices.changed() => {}
        }
    }
}

struct StatusUpdater<'a> {
    context: &'a NodeContext,
    /// The newest Node that the watch or a response has shown, or `None` until the node is registered.
    stored: Option<Node>,
    /// Only the first attempt to register uses it, because it grows old.
    found_at_start: Option<Node>,
    /// The resource version that the watch last showed.
    last_watched: Option<u64>,
    /// Whether a list has contradicted `stored`, so that only a new read can tell which of them is the newer.
    needs_read: bool,
    /// The status of the last write that succeeded.
    sent: Option<Status>,
    report_due: Instant,
    /// How long the last patch took.
    last_duration: Duration,
    repairs: TokenBucket,
    startup: NodeStartup,
}

impl StatusUpdater<'_> {
    /// Takes in the informer's Node, which may lag behind the response to a patch. Resource versions tell which is
    /// newer only between two lists, because a restore of etcd brings older ones back.
    fn observe(&mut self, watched: Option<&Node>, is_listed: bool) {
        let Some(watched) = watched else {
            self.needs_read = false;
            return;
        };
        let version = watched.meta.resource_version;
        let has_new_version = version != self.last_watched;
        self.last_watched = version;
        let Some(stored) = &mut self.stored else { return };
        if is_listed || (has_new_version && watched.meta.uid != stored.meta.uid) {
            self.needs_read |= watched != stored;
        } else if has_new_version && version > stored.meta.resource_version {
            *stored = watched.clone();
        }
    }

    /// Registers the node if need be. Writes the status if it has changed, is due, or was overwritten by someone else.
    async fn sync(&mut self, host_ips: &[IpAddr], images: &Value) -> Result<(), Error> {
        let context = self.context;
        if self.needs_read {
            let read = Some(context.api.get(&context.node_path()).await?);
            // A restore may also have undone the fields that are never read back.
            if read != self.stored {
                self.report_due = Instant::now();
            }
            self.stored = read;
            self.needs_read = false;
        }
        let stored = match &self.stored {
            Some(node) => node.status.clone(),
            None => self.register(Status::new(context, host_ips, images, &NodeStatus::default())).await?,
        };
        let status = Status::new(context, host_ips, images, &stored);
        let now = Instant::now();
        let is_due = self.sent.as_ref() != Some(&status) || now >= self.report_due;
        let needs_repair = !is_due && status.differs_from(&stored);
        let may_repair = needs_repair && self.repairs.try_take(now);
        if is_due || may_repair {
            let patch = json!({"status": status.to_patch(&stored, Timestamp::now())});
            let api = context.api.for_heartbeat(self.last_duration);
            let outcome = api.patch(&format!("{}/status", context.node_path()), &patch).await;
            self.last_duration = now.elapsed();
            self.stored = Some(outcome?);
            self.record_write(status, &stored);
        }
        Ok(())
    }

    async fn register(&mut self, status: Status) -> Result<NodeStatus, Error> {
        let context = self.context;
        let blank = NodeStatus::default();
        let (node, is_new) = match self.found_at_start.take() {
            Some(found) => (registration::reconcile_existing(context, found).await?, false),
            None => registration::register(context, &status.to_json(&blank, Timestamp::now())).await?,
        };
        info!(is_new, "registered the Node");
        let name = &context.config.node_name;
        let boot = &context.machine.boot_id;
        if is_new {
            self.startup.record_creation();
            self.record_write(status, &blank);
        } else if !["", boot].contains(&node.status.node_info.boot_id.as_str()) {
            context.events.warning("Rebooted", format!("Node {name} has been rebooted, boot id: {boot}"));
        }
        let stored = node.status.clone();
        self.stored = Some(node);
        Ok(stored)
    }

    /// Remembers a status that has replaced `before` in the API, and records an event for each condition that changed.
    fn record_write(&mut self, status: Status, before: &NodeStatus) {
        let config = &self.context.config;
        for changed in status.conditions.iter().filter(|condition| condition.unchanged_in(before).is_none()) {
            record_status_event(&self.context.events, &config.node_name, changed.event);
            if changed.event == "NodeReady" {
                self.startup.record_ready();
            }
        }
        self.sent = Some(status);
        self.report_due = Instant::now() + jittered(config.kubelet.node_status_report_frequency.0, 0.04);
    }
}
