//! What the node offers to all volume plugins.

use std::sync::Arc;

use keelet_config::Config;
use keelet_host::machine::Machine;
use keelet_model::{ResourceAmounts, SecretReference};

use super::csi::drivers::CsiDrivers;
use super::flex::driver::FlexDrivers;
use super::iscsi::locks::IscsiLocks;
use crate::client::ApiClient;
use crate::client::events::EventRecorder;
use crate::client::objects::{Content, Kind, ObjectCache};
use crate::volume::error::Error;
use crate::volume::mount_request::MountRequest;

/// The configuration, clients and node-wide state that all volumes share.
pub struct VolumeHost {
    pub config: Arc<Config>,
    pub api: ApiClient,
    pub objects: ObjectCache,
    pub node_events: EventRecorder,
    pub allocatable: ResourceAmounts,
    pub has_selinux: bool,
    /// Whether tmpfs has to be told to keep Secrets out of swap.
    pub forbid_swap: bool,
    pub csi_drivers: Arc<CsiDrivers>,
    pub(super) flex_drivers: FlexDrivers,
    pub(super) iscsi_locks: IscsiLocks,
}

impl VolumeHost {
    pub fn new(
        config: Arc<Config>,
        machine: &Machine,
        allocatable: ResourceAmounts,
        api: ApiClient,
        objects: ObjectCache,
        node_events: EventRecorder,
    ) -> Self {
        Self {
            has_selinux: machine.selinux,
            forbid_swap: !config.kubelet.fail_swap_on && machine.kernel_is_at_least(6, 4),
            csi_drivers: Arc::default(),
            flex_drivers: FlexDrivers::new(config.kubelet.volume_plugin_dir.clone()),
            iscsi_locks: IscsiLocks::default(),
            config,
            api,
            objects,
            node_events,
            allocatable,
        }
    }

    /// Reads the Secret that a volume refers to. The content is empty if there is no reference.
    pub(super) async fn secret(
        &self,
        reference: Option<&SecretReference>,
        request: &MountRequest,
    ) -> Result<Arc<Content>, Error> {
        let Some(SecretReference { name, namespace }) = reference else { return Ok(Arc::default()) };
        let namespace = if namespace.is_empty() { &request.pod.meta.namespace } else { namespace };
        Ok(self.objects.reader(namespace).get(Kind::Secret, name, false).await?.unwrap_or_default())
    }
}
