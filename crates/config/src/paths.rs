//! The directories that keelet uses on the node. Other programs rely on these being the kubelet's paths.

use std::path::PathBuf;

/// The top directories, from `--root-dir`, `--cert-dir` and `podLogsDir`.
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

    /// Returns the directory in which plugins create their registration sockets.
    pub fn plugin_registry(&self) -> PathBuf {
        self.root.join("plugins_registry")
    }

    /// Returns the directory for the state that keelet stores and the kubelet does not.
    pub fn keelet_state(&self) -> PathBuf {
        self.root.join("keelet")
    }

    pub fn seccomp_profiles(&self) -> PathBuf {
        self.root.join("seccomp")
    }
}

/// Returns the path of a file that comes with keelet, such as an RBAC manifest, for a remedy to name it.
pub fn installed_file(name: &str) -> String {
    let is_local = std::env::current_exe().is_ok_and(|program| program.starts_with("/usr/local"));
    format!("{}/share/keelet/{name}", if is_local { "/usr/local" } else { "/usr" })
}
