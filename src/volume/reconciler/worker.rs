//! The task that performs the operations of one volume.
//!
//! It performs one at a time, except for those that the state allows to run concurrently. It never abandons one that
//! changes the node.

use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use keelet_host::lock;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{Instrument, debug, debug_span, warn};

use super::operation::{Layer, Operation};
use super::state::NextAction;
use super::table::{TrackedVolume, VolumeTable};
use crate::problems::Problem;
use crate::supervisor;
use crate::volume::error::Error;
use crate::volume::metrics;
use crate::volume::mounted::MountedVolume;
use crate::volume::operations::{attach_detach, mount_device, mount_volume};
use crate::volume::plugins::context::VolumeContext;
use crate::volume::plugins::host::VolumeHost;
use crate::volume::plugins::registry::VolumeSpecExt;
use crate::volume::record::PluginData;
use crate::volume::spec::VolumeSpec;
use crate::volume::volumes_in_use::InUseReporter;

/// After this time an operation is reported to its pods as failed. It still keeps the volume until it really ends.
const OPERATION_DEADLINE: Duration = Duration::from_secs(120);
const TOOL_CHECK_PERIOD: Duration = Duration::from_millis(200);

/// Performs the operations of one volume.
pub struct VolumeWorker {
    volume: Arc<TrackedVolume>,
    in_use: Arc<InUseReporter>,
    context: VolumeContext,
}

impl VolumeWorker {
    pub fn new(
        host: Arc<VolumeHost>,
        in_use: Arc<InUseReporter>,
        volume: Arc<TrackedVolume>,
        plugin_data: PluginData,
    ) -> Self {
        let spec = volume.state.borrow().spec.clone();
        let paths = spec.paths(&host.config.paths.root);
        let context = VolumeContext::new(host, &volume.key, paths, spec, plugin_data);
        Self { volume, in_use, context }
    }

    /// Returns when nothing of the volume is wanted or left, and the volume has been removed from `table`.
    pub async fn run(mut self, table: Arc<VolumeTable>) {
        let volume = self.volume.clone();
        loop {
            let mut next = NextAction::Done;
            volume.state.send_modify(|state| next = state.begin_next_operation(Instant::now()));
            match next {
                NextAction::Do(operation) if volume.state.borrow().runs_concurrently(&operation) => {
                    self.spawn_concurrently(operation)
                }
                NextAction::Do(operation) => Box::pin(self.execute(&operation)).await,
                NextAction::Wait(until) => tokio::select! {
                    () = volume.wake_worker.notified() => {}
                    () = sleep_until(until.unwrap_or_else(Instant::now)), if until.is_some() => {}
                },
                NextAction::Done => {
                    // A pod may have come meanwhile. Pods are added under this lock, so none can come after the check.
                    let mut volumes = lock(&table);
                    if volume.state.borrow().is_done() {
                        volumes.remove(&volume.key);
                        return;
                    }
                }
            }
        }
    }

    /// Executes an operation in a task and with a context of its own, while this worker goes on.
    fn spawn_concurrently(&self, operation: Operation) {
        let mut worker =
            Self::new(self.context.host.clone(), self.in_use.clone(), self.volume.clone(), PluginData::default());
        let task = async move {
            worker.execute(&operation).await;
            worker.volume.wake_worker.notify_one();
        };
        supervisor::spawn("volume operation", task.in_current_span());
    }

    /// Performs an operation, and enters its outcome in the volume's state. One that only waits for the API server is
    /// given up when the state changes.
    async fn execute(&mut self, operation: &Operation) {
        let volume = self.volume.clone();
        let spec = self.volume.state.borrow().spec.clone();
        let started = Instant::now();
        let host = self.context.host.clone();
        let tool_lock = self.context.tool_lock.clone();
        let only_waits = self.only_waits(operation, &spec);
        debug!(volume = volume.key, step = operation_names(operation, &spec).0, "taking a step");
        let span = debug_span!("volume_operation", operation = operation_names(operation, &spec).0);
        let mut work = pin!(AssertUnwindSafe(self.perform(operation, &spec).instrument(span)).catch_unwind());
        let outcome = loop {
            tokio::select! {
                outcome = &mut work => break outcome.unwrap_or(Err(Error::Panicked)),
                () = volume.wake_worker.notified(), if only_waits => return,
                () = sleep(OPERATION_DEADLINE) => {
                    let cause = match (operation, tool_lock.holder()) {
                        (_, Ok(Some(pid))) => format!("process {pid} is still at work, and keeps the volume until it ends"),
                        (Operation::SetUp(Layer::InUse, _), _) => "the Node's volumesInUse cannot be updated".into(),
                        _ if only_waits => "the Node's volumesAttached lacks it; see the attach/detach controller".into(),
                        _ => "it keeps the volume until it ends".into(),
                    };
                    let problem = report_failure(&host, operation, &spec, &format!("not done after {}s: {cause}", started.elapsed().as_secs()));
                    volume.state.send_modify(|state| state.report_slow(operation, &problem));
                }
            }
        };
        if let Some(name) = operation_names(operation, &spec).1 {
            metrics::operation(&spec.plugin().metrics_name(), name, started, outcome.is_ok());
        }
        if outcome.is_ok() {
            Problem::VolumeNotReleased.clear(&spec.unique_name());
        }
        volume.state.send_modify(|state| match outcome {
            Ok(mounted) => state.succeed(operation, mounted),
            Err(error) => {
                state.fail(operation, report_failure(&host, operation, &spec, &error.to_string()), Instant::now())
            }
        });
    }

    /// Whether the operation changes nothing on the node, and so can be given up at any point.
    fn only_waits(&self, operation: &Operation, spec: &VolumeSpec) -> bool {
        match operation {
            Operation::SetUp(Layer::InUse, _) => true,
            Operation::SetUp(Layer::Attached, _) => attach_detach::is_controller_managed(&self.context.host, spec),
            _ => false,
        }
    }

    async fn perform(&mut self, operation: &Operation, spec: &VolumeSpec) -> Result<Option<MountedVolume>, Error> {
        // A tool from before a restart may still be at work.
        while self.context.tool_lock.holder()?.is_some() {
            sleep(TOOL_CHECK_PERIOD).await;
        }
        let key = &self.volume.key;
        let in_use = &self.in_use;
        let context = &mut self.context;
        match operation {
            Operation::Record(request) => {
                let pod_volumes = self.volume.state.borrow().pod_volumes();
                let paths = spec.paths(context.root());
                context.record_pod(spec, paths, pod_volumes, &request.pod.meta.uid).await?;
            }
            Operation::SetUp(Layer::InUse, _) => attach_detach::report_in_use(&context.host, in_use, key, spec).await,
            Operation::SetUp(Layer::Attached, request) => attach_detach::attach(context, in_use, spec, request).await?,
            Operation::SetUp(Layer::DeviceMounted, request) => mount_device::mount_device(context, request).await?,
            Operation::Mount(request) => return mount_volume::mount(context, request).await.map(Some),
            Operation::Refresh(request) => mount_volume::refresh(context, request).await?,
            Operation::Refuse(_, conflict) => return Err(conflict.clone().into()),
            Operation::Unmount(pod_volume) => mount_volume::unmount(context, pod_volume).await?,
            Operation::TearDown(Layer::DeviceMounted) => mount_device::unmount_device(context).await?,
            Operation::TearDown(Layer::Attached) => attach_detach::detach(context, spec).await?,
            Operation::TearDown(Layer::InUse) => attach_detach::allow_detach(in_use, key),
            Operation::TearDown(Layer::Recorded) => context.remove_record().await?,
            // The record is written by its own operation, and there is nothing below it.
            Operation::SetUp(Layer::None | Layer::Recorded, _) | Operation::TearDown(Layer::None) => {}
        }
        Ok(None)
    }
}

/// Reports a failure as an event of the operation's pod, or of the Node if the pod may be gone. Returns the message.
fn report_failure(host: &VolumeHost, operation: &Operation, spec: &VolumeSpec, problem: &str) -> String {
    let volume = operation.request().map_or(&spec.name, |request| &request.spec.name);
    let message = format!("{} failed for volume {volume:?} : {problem}", operation_names(operation, spec).0);
    match (operation.request(), operation) {
        (Some(request), _) => request.events.warning("FailedMount", &message),
        // The pod waits for this, and reports it.
        (None, Operation::Unmount(_)) => warn!(volume = spec.unique_name(), "{message}"),
        (None, _) => {
            let is_new = Problem::VolumeNotReleased.report(&spec.unique_name(), &message);
            if is_new {
                host.node_events.warning("FailedVolumeRelease", &message);
            }
        }
    }
    message
}

/// Returns the kubelet's names for an operation: the one in messages, and the one in metrics if it is measured.
fn operation_names(operation: &Operation, spec: &VolumeSpec) -> (&'static str, Option<&'static str>) {
    let by_mode = |filesystem, block| Some(if spec.is_block { block } else { filesystem });
    match operation {
        Operation::Record(_) | Operation::Refresh(_) | Operation::Refuse(..) => ("MountVolume.SetUp", None),
        Operation::SetUp(Layer::DeviceMounted, _) => ("MountVolume.MountDevice", Some("mount_device")),
        Operation::SetUp(layer, _) => {
            ("MountVolume.WaitForAttach", (spec.is_attachable && *layer == Layer::Attached).then_some("volume_attach"))
        }
        Operation::Mount(_) => ("MountVolume.SetUp", by_mode("volume_mount", "map_volume")),
        Operation::Unmount(_) => ("UnmountVolume.TearDown", by_mode("volume_unmount", "unmap_volume")),
        Operation::TearDown(Layer::DeviceMounted) => ("UnmountDevice", by_mode("unmount_device", "unmap_device")),
        Operation::TearDown(layer) => {
            ("DetachVolume.Detach", (spec.is_attachable && *layer == Layer::Attached).then_some("volume_detach"))
        }
    }
}
