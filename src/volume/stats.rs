//! What the node's statistics need to know of a pod's volumes.
#![allow(dead_code, reason = "the statistics are its only user")]

use std::path::PathBuf;

use super::Volumes;
use crate::host::lock;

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
}

impl Volumes {
    /// A pod's mounted volumes, without those that cannot be measured.
    pub async fn stats(&self, uid: &str) -> Vec<VolumeStats> {
        let mounted = lock(&self.held).get(uid).map(|mounted| mounted.borrow().clone()).unwrap_or_default();
        let measured = mounted.into_iter().filter_map(|(name, volume)| {
            let measure = match volume.meter {
                Meter::None => return None,
                Meter::Walk => Measure::Walk,
                Meter::Filesystem => Measure::Filesystem,
            };
            Some(VolumeStats { name, claim: None, path: volume.path, measure })
        });
        measured.collect()
    }
}
