//! The kernel settings that a Kubernetes node relies on.

use std::io;

use keelet_host::{IoContext, machine};
use tracing::info;

const DEFAULTS: [(&str, i64); 6] = [
    // Limits do the refusing, and a container that is out of memory must not take the node with it.
    ("vm/overcommit_memory", 1),
    ("vm/panic_on_oom", 0),
    // A broken node restarts.
    ("kernel/panic", 10),
    ("kernel/panic_on_oops", 1),
    // Each container takes a key.
    ("kernel/keys/root_maxkeys", 1_000_000),
    ("kernel/keys/root_maxbytes", 25_000_000),
];

/// If they are `protected`, a setting that differs is an error instead, and nothing is changed.
pub fn apply_defaults(protected: bool) -> io::Result<()> {
    for (name, wanted) in DEFAULTS {
        let path = format!("/proc/sys/{name}");
        let name = name.replace('/', ".");
        let found = machine::number(&path)?;
        if found != wanted && protected {
            return Err(io::Error::other(format!(
                "protectKernelDefaults: the sysctl {name} is {found}; set it to {wanted}"
            )));
        } else if found != wanted {
            std::fs::write(&path, wanted.to_string()).on("write", &path)?;
            info!(name, found, wanted, "changed a sysctl");
        }
    }
    Ok(())
}
