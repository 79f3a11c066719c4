//! Asks the kernel to give up a cgroup's page cache, in the ways that each version of cgroups has.

use std::cmp::Reverse;
use std::io;
use std::path::{Path, PathBuf};

use keelet_host::{files, machine};

use super::cgroup_manager::CgroupManager;

impl CgroupManager {
    /// Frees about `bytes` of cache, and never swaps anything out for it. It blocks. Cgroup v2 needs Linux 5.19.
    pub fn reclaim_cache(&self, cgroup: &Path, bytes: i64) -> io::Result<()> {
        match (self.is_v2(), machine::swap_is_on()?) {
            (true, false) => self.fs.write(cgroup, "memory.reclaim", &bytes.to_string()),
            // Kernels before 6.11 refuse the argument.
            (true, true) => self.fs.write(cgroup, "memory.reclaim", &format!("{bytes} swappiness=0")),
            (false, false) => self.empty_largest_caches(cgroup, bytes),
            (false, true) => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    /// Cgroup v1 can only drop all of a cgroup's cache, so the pods and the slices with the most go first.
    fn empty_largest_caches(&self, cgroup: &Path, mut bytes: i64) -> io::Result<()> {
        let cache_of = |part: PathBuf| {
            let memory = self.stats(&part).memory()?;
            Some((Reverse(memory.active_file + memory.inactive_file - memory.mapped_file), part))
        };
        let mut parts: Vec<_> = self.pods_and_slices(cgroup)?.into_iter().filter_map(cache_of).collect();
        parts.sort();
        for (Reverse(cache), part) in parts {
            if bytes <= 0 || cache <= 0 {
                break;
            }
            self.fs.write(&part, "memory.force_empty", "0")?;
            bytes -= cache;
        }
        Ok(())
    }

    /// Lists a cgroup's children, with the pods in place of the cgroups of the QoS classes.
    fn pods_and_slices(&self, cgroup: &Path) -> io::Result<Vec<PathBuf>> {
        let Some(dir) = self.fs.file(cgroup, "memory.stat").and_then(|file| Some(file.parent()?.to_owned())) else {
            return Ok(Vec::new());
        };
        let mut parts = Vec::new();
        for name in files::names_in(&dir)?.into_iter().filter(|name| dir.join(name).is_dir()) {
            let child = cgroup.join(name);
            if self.qos_paths().iter().any(|path| path.starts_with(&child)) {
                parts.extend(self.pods_and_slices(&child)?);
            } else {
                parts.push(child);
            }
        }
        Ok(parts)
    }
}
