//! The machine's hardware, operating system and identity.

pub mod cpus;
mod filesystems;
mod kernel_files;
mod numa;

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use procfs::{Current, LoadAverage, Meminfo};

use self::cpus::Cpu;
pub use self::filesystems::{Availability, FilesystemStats, device_name, filesystem_stats};
pub use self::kernel_files::read_number;
pub use self::numa::NumaNode;
use crate::files::{names_in, read_text};
use crate::if_present;

/// The facts about the machine that keelet reads once, when it starts.
#[derive(Debug, Default)]
pub struct Machine {
    pub cpus: i64,
    pub topology: Vec<Cpu>,
    /// A machine without NUMA has one node.
    pub numa_nodes: Vec<NumaNode>,
    pub memory_bytes: i64,
    pub swap_bytes: i64,
    pub booted_at: jiff::Timestamp,
    /// The number of huge pages, keyed by page size in bytes.
    pub huge_pages: BTreeMap<i64, i64>,
    pub max_pids: i64,
    pub kernel: String,
    pub os_image: String,
    pub machine_id: String,
    pub system_uuid: String,
    pub boot_id: String,
    pub apparmor: bool,
    pub selinux: bool,
    /// These per-CPU files are a thermal side channel, so containers must not see them.
    pub thermal_paths: Vec<String>,
}

impl Machine {
    pub fn inspect() -> io::Result<Self> {
        let first_of =
            |paths: &[&str]| paths.iter().find_map(|path| read_text(path).ok()).unwrap_or_default().trim().to_owned();
        let os_release = first_of(&["/etc/os-release", "/usr/lib/os-release"]);
        let os_image = os_release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME=")).unwrap_or("Unknown");
        let cpu_dir = Path::new("/sys/devices/system/cpu");
        let thermal_paths = names_in(cpu_dir)?.into_iter().map(|cpu| cpu_dir.join(cpu).join("thermal_throttle"));
        let topology = cpus::online()?;
        let memory = memory()?;
        let huge_pages = numa::huge_pages(Path::new("/sys/kernel/mm/hugepages"))?;
        let mut numa_nodes = numa::nodes()?;
        if numa_nodes.is_empty() {
            let memory_bytes = memory.mem_total.cast_signed();
            numa_nodes.push(NumaNode { memory_bytes, huge_pages: huge_pages.clone(), ..NumaNode::default() });
        }
        let booted_at =
            procfs::boot_time_secs().ok().and_then(|second| jiff::Timestamp::from_second(second.cast_signed()).ok());
        Ok(Self {
            cpus: topology.len() as i64,
            topology,
            numa_nodes,
            memory_bytes: memory.mem_total.cast_signed(),
            swap_bytes: memory.swap_total.cast_signed(),
            booted_at: booted_at.unwrap_or_default(),
            huge_pages,
            max_pids: read_number("/proc/sys/kernel/pid_max")?.min(read_number("/proc/sys/kernel/threads-max")?),
            kernel: rustix::system::uname().release().to_string_lossy().into_owned(),
            os_image: os_image.trim_matches(['"', '\'']).to_owned(),
            machine_id: first_of(&["/etc/machine-id", "/var/lib/dbus/machine-id"]),
            system_uuid: first_of(&["/sys/class/dmi/id/product_uuid", "/etc/machine-id"]),
            boot_id: boot_id().unwrap_or_default(),
            apparmor: Path::new("/sys/kernel/security/apparmor").exists()
                && first_of(&["/sys/module/apparmor/parameters/enabled"]) == "Y",
            selinux: Path::new("/sys/fs/selinux/enforce").exists(),
            thermal_paths: thermal_paths.filter(|path| path.exists()).map(|path| path.display().to_string()).collect(),
        })
    }

    pub fn kernel_is_at_least(&self, major: u32, minor: u32) -> bool {
        let mut parts = self.kernel.split(|c: char| !c.is_ascii_digit()).map(|part| part.parse().unwrap_or(0));
        (parts.next(), parts.next()) >= (Some(major), Some(minor))
    }
}

/// Returns the architecture as Go and Kubernetes spell it.
pub fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        "powerpc64" => "ppc64le",
        same => same,
    }
}

pub fn boot_id() -> io::Result<String> {
    Ok(read_text("/proc/sys/kernel/random/boot_id")?.trim().into())
}

pub fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

pub fn swap_is_on() -> io::Result<bool> {
    Ok(if_present(read_text("/proc/swaps"))?.is_some_and(|table| table.lines().count() > 1))
}

/// Returns the number of processes and threads, each of which uses a PID.
pub fn task_count() -> io::Result<i64> {
    Ok(LoadAverage::current().map_err(io::Error::other)?.max.into())
}

pub fn memory() -> io::Result<Meminfo> {
    Meminfo::current().map_err(io::Error::other)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn compares_kernel_versions_by_number() {
        let machine = Machine { kernel: "5.10.0-28-amd64".into(), ..Machine::default() };
        assert!(machine.kernel_is_at_least(5, 6) && machine.kernel_is_at_least(4, 15));
        assert!(!machine.kernel_is_at_least(6, 4));
    }
}
