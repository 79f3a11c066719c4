//! What the node's statistics need to know of a pod's volumes.

use std::path::PathBuf;
use std::time::Duration;

use futures::future::join_all;
use keelet_host::block::devices;
use keelet_host::mounts::namespace::on_host;
use tokio::time::timeout;

use super::mounted::{MetricsProvider, MountedVolume, MountedVolumes};
use super::plugins::csi::proto;
use super::plugins::csi::proto::volume_usage::Unit;
use super::plugins::host::VolumeHost;

/// One mounted volume of a pod, with its usage or the way to measure that.
pub struct VolumeStats {
    pub name: String,
    /// The claim's namespace and name.
    pub claim: Option<(String, String)>,
    pub path: PathBuf,
    pub measure: UsageSource,
}

/// How a volume's usage is found.
pub enum UsageSource {
    /// The volume is a directory on the node's disk, whose files have to be added up.
    DiskUsage,
    /// The volume has a filesystem of its own, for statvfs. That call can hang if the filesystem's server is away.
    StatFs,
    /// Like `StatFs`, for the files that keelet projects. No pod writes there, so the figure seldom changes.
    ProjectedStatFs,
    /// The usage is known already, from a CSI driver or as the size of a raw device.
    Reported { bytes: Option<UsageCounts>, inodes: Option<UsageCounts> },
}

/// The capacity and use of a volume, in bytes or in inodes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct UsageCounts {
    pub capacity: i64,
    pub used: i64,
    pub available: i64,
}

/// A volume that takes longer to answer is left out.
const MEASURE_TIMEOUT: Duration = Duration::from_secs(5);

/// Returns an entry for each of these volumes that can be measured.
pub(super) async fn collect(host: &VolumeHost, mounted: MountedVolumes) -> Vec<VolumeStats> {
    let measured = mounted.into_iter().map(|(name, volume)| async move {
        let measure = timeout(MEASURE_TIMEOUT, measure(host, &volume)).await.ok()??;
        Some(VolumeStats { name, claim: volume.claim, path: volume.path, measure })
    });
    let mut stats: Vec<VolumeStats> = join_all(measured).await.into_iter().flatten().collect();
    stats.sort_by(|one, other| one.name.cmp(&other.name));
    stats
}

async fn measure(host: &VolumeHost, volume: &MountedVolume) -> Option<UsageSource> {
    match &volume.metrics_provider {
        MetricsProvider::None => None,
        MetricsProvider::DiskUsage => Some(UsageSource::DiskUsage),
        MetricsProvider::StatFs if volume.is_projected => Some(UsageSource::ProjectedStatFs),
        MetricsProvider::StatFs => Some(UsageSource::StatFs),
        MetricsProvider::BlockDevice => {
            let device = volume.path.clone();
            let capacity = on_host(move || devices::size(&device)).await.ok()?.try_into().ok()?;
            Some(UsageSource::Reported { bytes: Some(UsageCounts { capacity, used: 0, available: 0 }), inodes: None })
        }
        MetricsProvider::Csi { driver, handle, path } => {
            let request =
                proto::NodeGetVolumeStatsRequest { volume_id: handle.clone(), volume_path: path.display().to_string() };
            let response = host.csi_drivers.find(driver)?.node_get_volume_stats(request).await.ok()?;
            let counts = |unit| {
                let usage = response.usage.iter().find(|usage| usage.unit() == unit)?;
                Some(UsageCounts { capacity: usage.total, used: usage.used, available: usage.available })
            };
            Some(UsageSource::Reported { bytes: counts(Unit::Bytes), inodes: counts(Unit::Inodes) })
        }
    }
}
