//! The name of a cgroup, and its path under the cgroupfs and systemd drivers.

use std::path::PathBuf;

use keelet_config::CgroupDriver;

/// The components of a cgroup's path, independent of the cgroup driver.
#[derive(Clone, Debug)]
pub struct CgroupName(Vec<String>);

impl CgroupName {
    /// Parses a setting such as `cgroupRoot`, which may be a cgroupfs path or a path of systemd slices.
    pub fn parse(path: &str) -> Self {
        match path.rsplit('/').next().and_then(|last| last.strip_suffix(".slice")) {
            Some(slice) => Self(slice.split('-').filter(|part| !part.is_empty()).map(Into::into).collect()),
            None => Self(path.split('/').filter(|part| !part.is_empty()).map(Into::into).collect()),
        }
    }

    pub fn child(&self, name: &str) -> Self {
        Self(self.0.iter().cloned().chain([name.to_owned()]).collect())
    }

    pub fn is_root(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the name of the cgroup's systemd unit.
    pub fn unit(&self) -> String {
        self.slice(self.0.len())
    }

    /// Returns the slice of the first `depth` components. A dash is systemd's separator, so it is escaped within one.
    fn slice(&self, depth: usize) -> String {
        let parts: Vec<String> = self.0.iter().take(depth).map(|part| part.replace('-', "_")).collect();
        format!("{}.slice", parts.join("-"))
    }

    /// Returns the path relative to the root of the hierarchy.
    pub fn path(&self, driver: CgroupDriver) -> PathBuf {
        match driver {
            CgroupDriver::Cgroupfs => self.0.iter().collect(),
            CgroupDriver::Systemd => (1..=self.0.len()).map(|depth| self.slice(depth)).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    #[test]
    fn names_are_upstreams_under_both_drivers() {
        let pod = CgroupName::parse("/").child("kubepods").child("burstable").child("poda-b");
        assert_eq!(pod.path(CgroupDriver::Cgroupfs), Path::new("kubepods/burstable/poda-b"));
        assert_eq!(
            pod.path(CgroupDriver::Systemd),
            Path::new("kubepods.slice/kubepods-burstable.slice/kubepods-burstable-poda_b.slice")
        );
        for root in ["/kubelet", "/kubelet.slice"] {
            assert_eq!(
                CgroupName::parse(root).child("kubepods").path(CgroupDriver::Systemd),
                Path::new("kubelet.slice/kubelet-kubepods.slice")
            );
        }
    }
}
