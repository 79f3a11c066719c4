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
    pub fn pods(&self) -> PathBuf {
        self.root.join("pods")
    }

    pub fn pod(&self, uid: &str) -> PathBuf {
        self.pods().join(uid)
    }

    pub fn seccomp_profiles(&self) -> PathBuf {
        self.root.join("seccomp")
    }
}
