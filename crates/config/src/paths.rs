//! Where things lie on disk. Other programs rely on these being upstream's paths.

use std::path::PathBuf;

#[derive(Clone, Debug)]
pub struct Paths {
    pub root: PathBuf,
    pub certificates: PathBuf,
    pub pod_logs: PathBuf,
    /// Holds a symlink to each container's log, for log collectors.
    pub container_logs: PathBuf,
}

impl Paths {
    pub const DEFAULT_ROOT: &str = "/var/lib/kubelet";

    pub fn pods(&self) -> PathBuf {
        self.root.join("pods")
    }

    pub fn pod(&self, uid: &str) -> PathBuf {
        self.pods().join(uid)
    }

    pub fn plugins(&self) -> PathBuf {
        self.root.join("plugins")
    }

    pub fn plugin_registry(&self) -> PathBuf {
        self.root.join("plugins_registry")
    }

    /// For the records that are keelet's own.
    pub fn own(&self) -> PathBuf {
        self.root.join("keelet")
    }

    pub fn seccomp_profiles(&self) -> PathBuf {
        self.root.join("seccomp")
    }
}
