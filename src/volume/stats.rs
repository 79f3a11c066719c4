//! What the node's statistics need to know of a pod's volumes.

use std::path::PathBuf;
use std::time::Duration;

use futures::future::join_all;
use keelet_host::block::devices;
use keelet_host::lock;
use keelet_host::mounts::namespace::on_host;
use tokio::time::timeout;

use super::{Mounted, Volumes};

/// A volume that takes longer to answer is left out.
const PATIENCE: Duration = Duration::from_secs(5);

pub struct VolumeStats {
    pub name: String,
    /// The claim's namespace and name.
    pub claim: Option<(String, String)>,
    pub path: PathBuf,
    pub measure: Measure,
}

pub enum Measure {
    /// A directory on the node's disk, whose files have to be added up.
    Walk,
    /// A filesystem of its own, for statvfs. That can hang if its server is away.
    Filesystem,
    /// A CSI driver's own figures, or the size of a raw device.
    Reported { bytes: Option<Counts>, inodes: Option<Counts> },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Counts {
    pub capacity: i64,
    pub used: i64,
    pub available: i64,
}

/// How a mounted volume is measured.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Meter {
    #[default]
    None,
    Walk,
    Filesystem,
    /// A raw device.
    Size,
    Driver {
        driver: String,
        handle: String,
        path: PathBuf,
    },
}

impl Volumes {
    /// A pod's mounted volumes, without those that cannot be measured.
    pub async fn stats(&self, uid: &str) -> Vec<VolumeStats> {
        let mounted = lock(&self.held).get(uid).map(|mounted| mounted.borrow().clone()).unwrap_or_default();
        let measured = mounted.into_iter().map(|(name, volume)| async move {
            let measure = timeout(PATIENCE, self.measure(&volume)).await.ok()??;
            Some(VolumeStats { name, claim: volume.claim, path: volume.path, measure })
        });
        join_all(measured).await.into_iter().flatten().collect()
    }

    async fn measure(&self, volume: &Mounted) -> Option<Measure> {
        match &volume.meter {
            Meter::None => None,
            Meter::Walk => Some(Measure::Walk),
            Meter::Filesystem => Some(Measure::Filesystem),
            Meter::Size => {
                let device = volume.path.clone();
                let capacity = on_host(move || devices::size(&device)).await.ok()?.try_into().ok()?;
                Some(Measure::Reported { bytes: Some(Counts { capacity, used: 0, available: 0 }), inodes: None })
            }
            Meter::Driver { driver, handle, path } => self.manager.plugins.csi.measure(driver, handle, path).await,
        }
    }
}
