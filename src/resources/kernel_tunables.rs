//! Sets or verifies the kernel tunables that a Kubernetes node relies on.

use std::io;

use keelet_config::{Config, Feature};
use keelet_host::{IoContext, machine};
use tracing::info;

const DEFAULTS: [(&str, i64); 6] = [
    // Cgroup limits bound memory, and a container that runs out of it must not take the node down.
    ("vm/overcommit_memory", 1),
    ("vm/panic_on_oom", 0),
    // A node whose kernel has failed reboots after ten seconds.
    ("kernel/panic", 10),
    ("kernel/panic_on_oops", 1),
    // Each container takes a key from root's quota in the kernel's keyring.
    ("kernel/keys/root_maxkeys", 1_000_000),
    ("kernel/keys/root_maxbytes", 25_000_000),
];

/// Sets the sysctls. With `protectKernelDefaults`, a value that differs is an error instead, and nothing is changed.
pub fn apply_defaults(config: &Config) -> io::Result<()> {
    for (name, wanted) in DEFAULTS {
        let path = format!("/proc/sys/{name}");
        let name = name.replace('/', ".");
        let found = machine::read_number(&path)?;
        if found != wanted && config.kubelet.protect_kernel_defaults {
            return Err(io::Error::other(format!(
                "protectKernelDefaults: the sysctl {name} is {found}; set it to {wanted}"
            )));
        } else if found != wanted {
            match std::fs::write(&path, wanted.to_string()).on("write", &path) {
                Ok(()) => info!(name, found, wanted, "changed a sysctl"),
                // These sysctls belong to the whole machine, which the root of a user namespace does not own.
                Err(error) if config.is_enabled(Feature::KubeletInUserNamespace) => {
                    info!(%error, "left a sysctl as it is")
                }
                Err(error) => return Err(error),
            }
        }
    }
    Ok(())
}
