//! NFS volumes. Each pod has a mount of its own.

use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use keelet_host::mounts;
use keelet_model::{NfsVolumeSource, PluginVolumeSource};
use tokio::time::timeout;
use tonic::async_trait;

use super::context::VolumeContext;
use super::host::VolumeHost;
use super::interface::{Mounter, Reconstructor, VolumePlugin};
use super::node_scan::{NodeScan, PodDirOwner};
use super::util::mount_util;
use super::util::validation::{check_address, check_text};
use crate::volume::error::Error;
use crate::volume::mount_request::MountRequest;
use crate::volume::mounted::{MetricsProvider, MountAttributes};
use crate::volume::spec::{NFS, PodVolume, VolumeSpec};

/// An unmount that takes longer than this is forced, because the server is taken for dead.
const UNMOUNT_TIMEOUT: Duration = Duration::from_secs(60);

#[async_trait]
impl VolumePlugin for NfsVolumeSource {
    fn name(&self) -> &str {
        NFS
    }

    /// Nothing is ever mounted here.
    fn global_dir(&self, spec: &VolumeSpec, root: &Path) -> PathBuf {
        root.join("plugins").join(NFS).join("mounts").join(&spec.name)
    }

    fn validate(&self) -> Result<(), Error> {
        check_address("nfs.server", &self.server)?;
        check_text("nfs.path", &self.path, "")
    }

    async fn complete_request(&self, _host: &VolumeHost, request: &mut MountRequest) -> Result<(), Error> {
        request.spec.exclusive_pod_uid = Some(request.pod.meta.uid.clone());
        request.expansion = None;
        Ok(())
    }

    fn mounter(&self) -> &dyn Mounter {
        self
    }
}

#[async_trait]
impl Mounter for NfsVolumeSource {
    async fn set_up(&self, context: &mut VolumeContext, request: &MountRequest) -> Result<MountAttributes, Error> {
        let NfsVolumeSource { server, path, .. } = self;
        let dir = context.pod_path(&request.pod_volume());
        if mount_util::mount_at(&dir).await?.is_none() {
            let export = if server.parse::<Ipv6Addr>().is_ok() {
                format!("[{server}]:{path}")
            } else {
                format!("{server}:{path}")
            };
            // mount.nfs would retry for two minutes in silence. keelet's own back-off tells the pod the cause of each
            // failure.
            let options =
                [vec!["retry=0".into()], mount_util::with_read_only(request.mount_options.clone(), request.read_only)];
            mount_util::mount(&context.tool_lock, export.as_ref(), &dir, "nfs", &options.concat()).await?;
        }
        Ok(MountAttributes {
            applies_fs_group: false,
            allows_relabel: false,
            metrics_provider: MetricsProvider::StatFs,
        })
    }

    async fn tear_down(&self, context: &VolumeContext, pod_volume: &PodVolume) -> Result<(), Error> {
        let dir = &context.pod_path(pod_volume);
        let mut unmount = std::pin::pin!(mount_util::unmount(dir));
        loop {
            match timeout(UNMOUNT_TIMEOUT, &mut unmount).await {
                Ok(outcome) => break outcome?,
                // The forced unmount may fail itself, and still free the first call.
                Err(_) => drop(mount_util::with_path(dir, mounts::force_unmount).await),
            }
        }
        Ok(mount_util::remove_empty(dir).await?)
    }
}

impl Reconstructor for NfsVolumeSource {
    fn identify_pod_dir(_scan: &NodeScan, plugin: &str, _dir: &Path, pod_volume: &PodVolume) -> Option<PodDirOwner> {
        (plugin == NFS).then(|| {
            PodDirOwner::Volume(VolumeSpec::for_one_pod(
                pod_volume,
                PluginVolumeSource::Nfs(NfsVolumeSource::default()),
            ))
        })
    }
}
