//! The paths at which a driver stages and publishes a volume.

use std::path::PathBuf;

use super::client::NodeCapability;
use crate::volume::plugins::context::VolumeContext;
use crate::volume::spec::PodVolume;

/// Where a driver is to put a volume, and the directory for its `vol_data.json`.
pub struct TargetPaths {
    pub path: PathBuf,
    pub data_dir: PathBuf,
}

impl TargetPaths {
    pub fn for_staging(context: &VolumeContext) -> Self {
        let dir = context.global_dir();
        let spec = &context.record.spec;
        match spec.is_block {
            true => Self { path: block_dir(context, "staging"), data_dir: dir.with_file_name("data") },
            false => Self { data_dir: dir.with_file_name(""), path: dir },
        }
    }

    pub fn for_publishing(context: &VolumeContext, pod_volume: &PodVolume) -> Self {
        let path = context.pod_path(pod_volume);
        match context.record.spec.is_block {
            true => Self { path: block_dir(context, "publish").join(&pod_volume.pod), ..Self::for_staging(context) },
            false => Self { data_dir: path.with_file_name(""), path },
        }
    }

    pub fn text(&self) -> String {
        self.path.display().to_string()
    }
}

/// Returns the directory in which a raw device is staged or published. `purpose` is `staging` or `publish`.
pub fn block_dir(context: &VolumeContext, purpose: &str) -> PathBuf {
    context.root().join("plugins/kubernetes.io/csi/volumeDevices").join(purpose).join(&context.record.spec.name)
}

/// Returns the `staging_target_path` for a later call, which is empty if the volume has not been staged.
pub fn staging_path(context: &VolumeContext, capabilities: &[NodeCapability]) -> String {
    let is_staged =
        capabilities.contains(&NodeCapability::StageUnstageVolume) && context.record.spec.exclusive_pod_uid.is_none();
    if is_staged { TargetPaths::for_staging(context).text() } else { String::new() }
}
