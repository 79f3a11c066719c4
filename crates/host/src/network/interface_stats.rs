//! Reads the traffic counters of a network namespace's interfaces.

use procfs::FromRead;
use procfs::net::{DeviceStatus, InterfaceDeviceStatus};

/// Prefixes of interfaces whose traffic is also counted on another interface, or never leaves the namespace.
const UNCOUNTED: [&str; 4] = ["lo", "veth", "docker", "nerdctl"];

/// The counters in the namespace of process `pid`, or in keelet's own without one. Empty if the process is gone.
pub fn read(pid: Option<i32>) -> Vec<DeviceStatus> {
    let path = format!("/proc/{}/net/dev", pid.map_or("self".into(), |pid| pid.to_string()));
    let all = InterfaceDeviceStatus::from_file(path).into_iter().flat_map(|table| table.0.into_values());
    let mut counted: Vec<_> = all.filter(|one| !UNCOUNTED.iter().any(|prefix| one.name.starts_with(prefix))).collect();
    counted.sort_by(|a, b| a.name.cmp(&b.name));
    counted
}
