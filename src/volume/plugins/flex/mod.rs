//! FlexVolume. Each operation is a call to a driver, with a fall-back for drivers that do not support it.

mod attach_detach;
mod calls;
pub mod driver;
mod error;
mod mounter;
mod reconstruction;

use std::path::{Path, PathBuf};

use keelet_model::{FlexVolumeSource, PluginVolumeSource};
use tonic::async_trait;

use self::calls::{DriverCalls, json_options, path_argument};
use super::context::VolumeContext;
use super::host::VolumeHost;
use super::interface::{Attacher, DeviceMounter, Mounter, PluginProperties, VolumePlugin};
use super::util::filesystem;
use super::util::validation::check_text;
use crate::volume::error::Error;
use crate::volume::expansion::Expansion;
use crate::volume::mount_request::MountRequest;
use crate::volume::pod_dirs;
use crate::volume::spec::{CSI, FC, ISCSI, LOCAL, NFS, RBD, VolumeSpec, escape_plugin_name};

#[async_trait]
impl VolumePlugin for FlexVolumeSource {
    fn name(&self) -> &str {
        &self.driver
    }

    fn properties(&self) -> PluginProperties {
        PluginProperties { rejects_mount_options: true, may_serve_without_mount: true, ..PluginProperties::default() }
    }

    fn global_dir(&self, spec: &VolumeSpec, root: &Path) -> PathBuf {
        root.join("plugins/kubernetes.io/flexvolume").join(&self.driver).join("mounts").join(&spec.name)
    }

    /// An attachable inline volume is known by its bare name, which pods choose as they like.
    fn is_same_source(&self, other: &PluginVolumeSource) -> bool {
        matches!(other, PluginVolumeSource::Flex(other) if self.options == other.options)
    }

    fn validate(&self) -> Result<(), Error> {
        let driver = &self.driver;
        check_text("flexVolume.driver", driver, "~")?;
        let is_built_in = [RBD, ISCSI, FC, CSI, LOCAL, NFS].contains(&driver.as_str())
            || pod_dirs::is_ephemeral(&escape_plugin_name(driver));
        let is_name = |part: &str| !part.is_empty() && !part.starts_with('.');
        match driver.split('/').count() <= 2 && driver.split('/').all(is_name) && !is_built_in {
            true => Ok(()),
            false => Err(Error::Invalid(format!("flexVolume.driver {driver:?} is not a VENDOR/DRIVER of its own"))),
        }
    }

    async fn complete_request(&self, host: &VolumeHost, request: &mut MountRequest) -> Result<(), Error> {
        let capabilities = host.flex_drivers.load(&self.driver).await?.capabilities;
        request.spec.is_attachable = capabilities.attach;
        request.spec.exclusive_pod_uid = (!capabilities.attach).then(|| request.pod.meta.uid.clone());
        if !capabilities.resize {
            request.expansion = None;
        }
        Ok(())
    }

    fn attacher(&self) -> Option<&dyn Attacher> {
        Some(self)
    }

    fn device_mounter(&self) -> Option<&dyn DeviceMounter> {
        Some(self)
    }

    fn mounter(&self) -> &dyn Mounter {
        self
    }

    async fn node_expand(
        &self,
        context: &VolumeContext,
        request: &MountRequest,
        expansion: &Expansion,
    ) -> Result<(), Error> {
        let dir = context.pod_path(&request.pod_volume());
        let options = json_options(self, request, []);
        let new_size = expansion.to.value().to_string();
        let old_size = expansion.from.value().to_string();
        let calls = DriverCalls::new(context, self).await?;
        match calls
            .call("expandfs", &[&options, &path_argument(&context.device), &path_argument(&dir), &new_size, &old_size])
            .await?
        {
            Some(_) => Ok(()),
            None => filesystem::resize(context, &context.global_dir()).await,
        }
    }
}
