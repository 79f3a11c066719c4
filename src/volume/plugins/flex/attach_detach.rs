//! Has a driver attach and detach a volume, on a node where the attach/detach controller does not.

use keelet_model::FlexVolumeSource;
use tonic::async_trait;

use super::calls::{DriverCalls, json_options};
use super::driver::QUERY_DEADLINE;
use crate::volume::error::Error;
use crate::volume::mount_request::MountRequest;
use crate::volume::plugins::context::VolumeContext;
use crate::volume::plugins::interface::Attacher;

#[async_trait]
impl Attacher for FlexVolumeSource {
    async fn attach(&self, context: &mut VolumeContext, request: &MountRequest) -> Result<(), Error> {
        let calls = DriverCalls::new(context, self).await?;
        let node = context.host.config.node_name.clone();
        let arguments = [&*json_options(self, request, []), &node];
        if let Some(device) = &context.record.plugin_data.attached_device
            && calls
                .query("isattached", &arguments, QUERY_DEADLINE)
                .await?
                .is_some_and(|reply| reply.is_true("attached"))
        {
            context.device = device.into();
            return Ok(());
        }
        let device = calls.call("attach", &arguments).await?.map(|reply| reply.text("device")).unwrap_or_default();
        context.device = device.clone().into();
        Ok(context.update_record(|plugin_data| plugin_data.attached_device = Some(device)).await?)
    }

    async fn detach(&self, context: &mut VolumeContext) -> Result<(), Error> {
        let calls = DriverCalls::new(context, self).await?;
        calls.call("detach", &[&context.record.spec.name, &context.host.config.node_name]).await?;
        context.record.plugin_data.attached_device = None;
        Ok(())
    }
}
