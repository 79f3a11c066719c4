//! The task that owns one volume. It takes one step at a time, but for those that the ledger lets run aside,
//! and never abandons one that changes the node.

use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use keelet_model::Storage;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{debug, warn};

use super::ledger::{Level, Next, Step};
use super::{Manager, Volume};
use crate::supervisor;
use crate::volume::plugins::Site;
use crate::volume::record::Notes;
use crate::volume::spec::Spec;
use crate::volume::{Error, Mounted, metrics};

/// After this time a step counts as failed to its pods. It keeps the volume until it really ends.
const DEADLINE: Duration = Duration::from_secs(120);
const LEASE_CHECK: Duration = Duration::from_millis(200);

pub async fn run(manager: Arc<Manager>, volume: Arc<Volume>, site: Site) {
    let mut owner = Owner { manager: &manager, volume: &volume, site };
    loop {
        let mut next = Next::Done;
        volume.ledger.send_modify(|ledger| next = ledger.begin(Instant::now()));
        match next {
            Next::Do(step) if volume.ledger.borrow().runs_aside(&step) => {
                supervisor::spawn("volume operation", take_aside(manager.clone(), volume.clone(), step));
            }
            Next::Do(step) => Box::pin(owner.take(&step)).await,
            Next::Wait(until) => tokio::select! {
                () = volume.wake_owner.notified() => {}
                () = sleep_until(until.unwrap_or_else(Instant::now)), if until.is_some() => {}
            },
            Next::Done if manager.retire(&volume) => return,
            Next::Done => {}
        }
    }
}

async fn take_aside(manager: Arc<Manager>, volume: Arc<Volume>, step: Step) {
    let site = Site::new(manager.plugins.clone(), volume.ledger.borrow().spec.clone(), Notes::default());
    Owner { manager: &manager, volume: &volume, site }.take(&step).await;
    volume.wake_owner.notify_one();
}

struct Owner<'a> {
    manager: &'a Manager,
    volume: &'a Volume,
    site: Site,
}

impl Owner<'_> {
    async fn take(&mut self, step: &Step) {
        let volume = self.volume;
        let spec = self.volume.ledger.borrow().spec.clone();
        let started = Instant::now();
        let lease = self.site.lease.clone();
        let only_waits = self.only_waits(step, &spec);
        debug!(volume = volume.key, step = names(step, &spec).0, "taking a step");
        let mut work = pin!(AssertUnwindSafe(self.perform(step, &spec)).catch_unwind());
        let outcome = loop {
            tokio::select! {
                outcome = &mut work => break outcome.unwrap_or_else(|_| Err(Error::Invalid("keelet panicked".into()))),
                () = volume.wake_owner.notified(), if only_waits => return,
                () = sleep(DEADLINE) => {
                    let cause = match (step, lease.holder()) {
                        (_, Ok(Some(pid))) => format!("process {pid} is still at work, and keeps the volume until it ends"),
                        (Step::Raise(Level::Claimed, _), _) => "the Node's volumesInUse cannot be updated".into(),
                        _ if only_waits => "the Node's volumesAttached lacks it; see the attach/detach controller".into(),
                        _ => "it keeps the volume until it ends".into(),
                    };
                    let problem = complain(step, &spec, &format!("not done after {}s: {cause}", started.elapsed().as_secs()));
                    volume.ledger.send_modify(|ledger| ledger.stall(step, &problem));
                }
            }
        };
        if let Some(operation) = names(step, &spec).1 {
            metrics::operation(&spec.plugin_with_driver(), operation, started, outcome.is_ok());
        }
        volume.ledger.send_modify(|ledger| match outcome {
            Ok(mounted) => ledger.succeed(step, mounted),
            Err(error) => ledger.fail(step, complain(step, &spec, &error.to_string()), Instant::now()),
        });
    }

    fn only_waits(&self, step: &Step, spec: &Spec) -> bool {
        match step {
            Step::Raise(Level::Claimed, _) => true,
            Step::Raise(Level::Attached, _) => self.controller_attaches(spec),
            _ => false,
        }
    }

    /// The controller of Kubernetes 1.34 knows nothing of RBD, for which attaching does nothing anyway.
    fn controller_attaches(&self, spec: &Spec) -> bool {
        let plugins = &self.manager.plugins;
        let is_in_charge = plugins.config.kubelet.enable_controller_attach_detach && !plugins.api.is_standalone();
        is_in_charge && !matches!(spec.storage, Storage::Rbd(_))
    }

    async fn perform(&mut self, step: &Step, spec: &Spec) -> Result<Option<Mounted>, Error> {
        // A tool from before a restart may still be at work.
        while self.site.lease.holder()?.is_some() {
            sleep(LEASE_CHECK).await;
        }
        let claims = &self.manager.claims;
        let by_controller = self.controller_attaches(spec);
        let site = &mut self.site;
        match step {
            Step::Record(request) => {
                let seats = self.volume.ledger.borrow().seats();
                site.record(spec, seats, &request.seat()).await?;
            }
            Step::Raise(Level::Staged, request) => site.stage(request).await?,
            Step::Publish(request) => return site.publish(request).await.map(Some),
            Step::Refresh(request) => site.refresh(request).await?,
            Step::Refuse(_, objection) => return Err(Error::Invalid(objection.clone())),
            Step::Unpublish(seat) => site.unpublish(seat).await?,
            Step::Lower(Level::Staged) => site.unstage().await?,
            Step::Lower(Level::Recorded) => site.forget().await?,
            Step::Lower(Level::Claimed) => claims.release(&self.volume.key),
            _ if !spec.is_attachable => {}
            Step::Raise(Level::Claimed, _) if site.plugins.api.is_standalone() => {}
            Step::Raise(Level::Claimed, _) => claims.claim(&self.volume.key, &spec.unique_name()).await,
            // Its CSIDriver has come, or changed, since the volume was first asked for.
            Step::Raise(_, request) if !request.spec.is_attachable => {}
            Step::Raise(_, _) if by_controller => site.device = claims.attachment(&spec.unique_name()).await.into(),
            Step::Raise(_, request) => site.attach(request).await?,
            Step::Lower(_) if by_controller => {}
            Step::Lower(_) => site.detach().await?,
        }
        Ok(None)
    }
}

/// Tells the step's pod, or else the log. Returns the message.
fn complain(step: &Step, spec: &Spec, problem: &str) -> String {
    let volume = step.request().map_or(&spec.name, |request| &request.spec.name);
    let message = format!("{} failed for volume {volume:?} : {problem}", names(step, spec).0);
    match step.request() {
        Some(request) => request.events.warning("FailedMount", &message),
        None => warn!(volume = spec.unique_name(), "{message}"),
    }
    message
}

/// Upstream's names for a step, in messages and in metrics.
fn names(step: &Step, spec: &Spec) -> (&'static str, Option<&'static str>) {
    let by_mode = |filesystem, block| Some(if spec.is_block { block } else { filesystem });
    match step {
        Step::Record(_) | Step::Refresh(_) | Step::Refuse(..) => ("MountVolume.SetUp", None),
        Step::Raise(Level::Staged, _) => ("MountVolume.MountDevice", Some("mount_device")),
        Step::Raise(level, _) => {
            ("MountVolume.WaitForAttach", (spec.is_attachable && *level == Level::Attached).then_some("volume_attach"))
        }
        Step::Publish(_) => ("MountVolume.SetUp", by_mode("volume_mount", "map_volume")),
        Step::Unpublish(_) => ("UnmountVolume.TearDown", by_mode("volume_unmount", "unmap_volume")),
        Step::Lower(Level::Staged) => ("UnmountDevice", by_mode("unmount_device", "unmap_device")),
        Step::Lower(level) => {
            ("DetachVolume.Detach", (spec.is_attachable && *level == Level::Attached).then_some("volume_detach"))
        }
    }
}
