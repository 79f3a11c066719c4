//! The sysctls that a pod may set.

use keelet_model::Pod;
use keelet_model::names::{KernelNamespace, dotted_sysctl, sysctl_namespace};

use super::inputs::NodeInfo;
use crate::pod::Failure;

/// The safe sysctls, each with the first kernel version that confines it to a namespace.
const SAFE: [(&str, (u32, u32)); 12] = [
    ("kernel.shm_rmid_forced", (0, 0)),
    ("net.ipv4.ip_local_port_range", (0, 0)),
    ("net.ipv4.ip_local_reserved_ports", (3, 16)),
    ("net.ipv4.ip_unprivileged_port_start", (0, 0)),
    ("net.ipv4.ping_group_range", (0, 0)),
    ("net.ipv4.tcp_fin_timeout", (4, 6)),
    ("net.ipv4.tcp_keepalive_intvl", (4, 5)),
    ("net.ipv4.tcp_keepalive_probes", (4, 5)),
    ("net.ipv4.tcp_keepalive_time", (4, 5)),
    ("net.ipv4.tcp_rmem", (4, 15)),
    ("net.ipv4.tcp_syncookies", (0, 0)),
    ("net.ipv4.tcp_wmem", (4, 15)),
];

/// Rejects a pod that sets a sysctl which is not allowed, or which would change the host's namespace.
pub fn rejection(pod: &Pod, node: &NodeInfo) -> Option<Failure> {
    pod.spec.security_context.sysctls.iter().find_map(|sysctl| {
        let name = dotted_sysctl(&sysctl.name);
        let is_safe =
            SAFE.iter().any(|(safe, (major, minor))| *safe == name && node.machine.kernel_is_at_least(*major, *minor));
        let is_allowed =
            node.config.kubelet.allowed_unsafe_sysctls.iter().map(|pattern| dotted_sysctl(pattern)).any(|pattern| {
                pattern == name || pattern.strip_suffix('*').is_some_and(|prefix| name.starts_with(prefix))
            });
        // The only allowed names that have no namespace of their own come from `kernel.shm*` and `kernel.msg*`.
        let problem = match sysctl_namespace(&name).unwrap_or(KernelNamespace::Ipc) {
            _ if !is_safe && !is_allowed => "not allowlisted",
            KernelNamespace::Net if pod.spec.host_network => "not allowed with host Net enabled",
            KernelNamespace::Ipc if pod.spec.host_ipc => "not allowed with host IPC enabled",
            _ => return None,
        };
        Some(Failure::new("SysctlForbidden", format!("forbidden sysctl: {name:?} {problem}")))
    })
}
