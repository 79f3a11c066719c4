//! Attaches a volume to the node, and detaches it.
//!
//! Usually the attach/detach controller does both. The node then only lists the volume in `volumesInUse`, waits for it
//! in `volumesAttached`, and allows the detach by taking it out of `volumesInUse` again.

use std::convert::Infallible;
use std::time::Duration;

use tokio::time::sleep;

use crate::flow_control::BackOff;
use crate::volume::error::Error;
use crate::volume::mount_request::MountRequest;
use crate::volume::plugins::context::VolumeContext;
use crate::volume::plugins::host::VolumeHost;
use crate::volume::plugins::registry::VolumeSpecExt;
use crate::volume::spec::VolumeSpec;
use crate::volume::volumes_in_use::InUseReporter;

/// Whether the attach/detach controller attaches and detaches this volume, rather than the node.
pub fn is_controller_managed(host: &VolumeHost, spec: &VolumeSpec) -> bool {
    let is_enabled = host.config.kubelet.enable_controller_attach_detach && !host.api.is_standalone();
    is_enabled && !spec.plugin().properties().is_unknown_to_controller
}

/// Returns once an attachable volume is in the Node's `volumesInUse`, which keeps the controller from detaching it.
/// One that has ceased to be attachable is taken out, so that the controller drops its VolumeAttachment.
pub async fn report_in_use(host: &VolumeHost, in_use: &InUseReporter, key: &str, spec: &VolumeSpec) {
    match spec.is_attachable && !host.api.is_standalone() {
        true => in_use.add(key, &spec.unique_name()).await,
        false => in_use.remove(key),
    }
}

/// Takes the volume out of `volumesInUse`. From then on, the controller may detach it.
pub fn allow_detach(in_use: &InUseReporter, key: &str) {
    in_use.remove(key);
}

/// Waits for the controller to attach the volume, or has the plugin attach it.
pub async fn attach(
    context: &mut VolumeContext,
    in_use: &InUseReporter,
    spec: &VolumeSpec,
    request: &MountRequest,
) -> Result<(), Error> {
    // The two differ if the volume's CSIDriver has appeared, or changed, since the volume was first asked for.
    if !spec.is_attachable || !request.spec.is_attachable {
        return Ok(());
    }
    if is_controller_managed(&context.host, spec) {
        let name = spec.unique_name();
        let device = tokio::select! {
            device = in_use.wait_for_attach(&name) => device,
            never = explain_wait_for_controller(&context.host, request) => match never {},
        };
        request.events.set_wait_cause(None);
        context.device = device.into();
        return Ok(());
    }
    match request.spec.plugin().attacher() {
        Some(attacher) => attacher.attach(context, request).await,
        None => Ok(()),
    }
}

/// Keeps the cause of the pod's wait up to date. Most attachments take a few seconds, so it begins only after those.
async fn explain_wait_for_controller(host: &VolumeHost, request: &MountRequest) -> Infallible {
    let mut back_off = BackOff::new(Duration::from_secs(4), Duration::from_secs(60));
    loop {
        sleep(back_off.step()).await;
        let unlisted = || format!("the Node's volumesAttached lacks {}", request.spec.unique_name());
        let state = request.spec.plugin().attachment_state(host).await.unwrap_or_else(unlisted);
        request.events.set_wait_cause(Some(&format!("the attach/detach controller has not attached it: {state}")));
    }
}

/// Has the plugin detach the volume, unless that is left to the controller.
pub async fn detach(context: &mut VolumeContext, spec: &VolumeSpec) -> Result<(), Error> {
    if !spec.is_attachable || is_controller_managed(&context.host, spec) {
        return Ok(());
    }
    let recorded = context.record.spec.clone();
    match recorded.plugin().attacher() {
        Some(attacher) => attacher.detach(context).await,
        None => Ok(()),
    }
}
