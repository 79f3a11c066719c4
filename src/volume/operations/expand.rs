//! Expands a mounted volume whose claim has grown.

use tokio::time::Instant;

use crate::volume::error::Error;
use crate::volume::metrics;
use crate::volume::mount_request::MountRequest;
use crate::volume::plugins::context::VolumeContext;
use crate::volume::plugins::registry::VolumeSpecExt;

/// A volume that cannot be expanded is still usable, so a failure is only an event. It is tried again at the next sync.
pub async fn expand_if_pending(context: &mut VolumeContext, request: &MountRequest) {
    let Some(expansion) = request.expansion.as_ref().filter(|expansion| expansion.to.value() > context.expanded_to)
    else {
        return;
    };
    let plugin = request.spec.plugin();
    let name = &request.spec.name;
    let started = Instant::now();
    let outcome = match request.read_only {
        true => Err(Error::ExpandReadOnly),
        false => {
            expansion.run_with_claim_status(&context.host.api, plugin.node_expand(context, request, expansion)).await
        }
    };
    metrics::operation(&plugin.metrics_name(), "volume_fs_resize", started, outcome.is_ok());
    match outcome {
        Ok(()) => {
            context.expanded_to = expansion.to.value();
            let message = format!("MountVolume.NodeExpandVolume succeeded for volume {name:?}");
            request.events.normal("FileSystemResizeSuccessful", message);
        }
        Err(error) => {
            let message = format!("MountVolume.NodeExpandVolume failed for volume {name:?} : {error}");
            request.events.warning("VolumeResizeFailed", message);
        }
    }
}
