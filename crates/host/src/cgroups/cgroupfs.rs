//! The cgroup filesystem, in version 1 or 2.

use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::process::{Pid, Signal, kill_process};

use crate::files::{make_dirs, names_in, read_text};
use crate::{IoContext, if_present, mounts};

const ROOT: &str = "/sys/fs/cgroup";
const CONTROLLERS: [&str; 6] = ["cpu", "cpuset", "memory", "pids", "hugetlb", "io"];

/// The mounted cgroup hierarchies. The methods take paths without a leading slash, such as `kubepods/burstable`.
#[derive(Debug)]
pub enum Cgroupfs {
    /// Holds each hierarchy's mount point, with its controllers.
    V1(Vec<(PathBuf, Vec<String>)>),
    /// Holds the controllers of the unified hierarchy.
    V2(Vec<String>),
}

impl Cgroupfs {
    pub fn detect() -> io::Result<Self> {
        if let Some(controllers) = if_present(read_text(Path::new(ROOT).join("cgroup.controllers")))? {
            return Ok(Self::V2(controllers.split_whitespace().map(Into::into).collect()));
        }
        let mut hierarchies: Vec<(PathBuf, Vec<String>)> = Vec::new();
        for mount in mounts::below(Path::new(ROOT))? {
            // Mounts come newest first, and a tmpfs on the root hides all that are older.
            if mount.point == Path::new(ROOT) {
                break;
            }
            if mount.fs_type.starts_with("cgroup") && mount.point.parent() == Some(Path::new(ROOT)) {
                hierarchies.push((mount.point, mount.fs_options.split(',').map(Into::into).collect()));
            }
        }
        Ok(Self::V1(hierarchies))
    }

    pub fn is_v2(&self) -> bool {
        matches!(self, Self::V2(_))
    }

    /// Returns the path of a control file such as `memory.max`, if its controller exists.
    pub fn file(&self, cgroup: &Path, name: &str) -> Option<PathBuf> {
        Some(self.hierarchy_of(name)?.join(cgroup).join(name))
    }

    /// Returns the mount point of the hierarchy that has a control file.
    pub(super) fn hierarchy_of(&self, name: &str) -> Option<&Path> {
        let controller = name.split('.').next()?;
        let has = |controllers: &[String]| controllers.iter().any(|known| known == controller);
        match self {
            Self::V1(hierarchies) => Some(&hierarchies.iter().find(|(_, controllers)| has(controllers))?.0),
            Self::V2(controllers) => (has(controllers) || name.ends_with(".pressure")).then_some(Path::new(ROOT)),
        }
    }

    pub fn write(&self, cgroup: &Path, name: &str, value: &str) -> io::Result<()> {
        let path = self
            .file(cgroup, name)
            .ok_or_else(|| io::Error::other(format!("the kernel has no cgroup controller for {name}")))?;
        fs::write(&path, value).on(&format!("write {value} to"), &path)
    }

    pub fn exists(&self, cgroup: &Path) -> bool {
        self.roots().any(|root| root.join(cgroup).exists())
    }

    /// Creates a cgroup whose parent exists.
    pub fn create(&self, cgroup: &Path) -> io::Result<()> {
        let parent = cgroup.parent().unwrap_or(Path::new(""));
        for root in self.roots() {
            make_dirs(&root.join(cgroup), 0o755)?;
        }
        match self {
            // A new cpuset is empty and could hold no process, so it gets its parent's CPUs and memory nodes.
            Self::V1(_) => {
                for name in ["cpuset.cpus", "cpuset.mems"] {
                    if let Some((own, inherited)) = self.file(cgroup, name).zip(self.file(parent, name))
                        && read_text(own)?.trim().is_empty()
                    {
                        self.write(cgroup, name, read_text(inherited)?.trim())?;
                    }
                }
            }
            Self::V2(known) => {
                for ancestor in parent.ancestors().collect::<Vec<_>>().into_iter().rev() {
                    let path = Path::new(ROOT).join(ancestor).join("cgroup.subtree_control");
                    let enabled = read_text(&path)?;
                    let wanted = known.iter().filter(|name| CONTROLLERS.contains(&name.as_str()));
                    for name in wanted.filter(|name| !enabled.split_whitespace().any(|on| on == *name)) {
                        fs::write(&path, format!("+{name}")).on(&format!("enable {name} in"), &path)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Removes a cgroup and all below it. Processes that are left there are killed, and the call may have to be
    /// repeated.
    pub fn remove(&self, cgroup: &Path) -> io::Result<()> {
        self.roots().try_for_each(|root| remove_tree(&root.join(cgroup)))
    }

    fn roots(&self) -> impl Iterator<Item = &Path> {
        let (v1, v2) = match self {
            Self::V1(hierarchies) => (hierarchies.as_slice(), None),
            Self::V2(_) => ([].as_slice(), Some(Path::new(ROOT))),
        };
        v1.iter().map(|(root, _)| root.as_path()).chain(v2)
    }
}

fn remove_tree(dir: &Path) -> io::Result<()> {
    if if_present(fs::remove_dir(dir)).is_ok() {
        return Ok(());
    }
    for child in names_in(dir)?.iter().map(|name| dir.join(name)).filter(|path| path.is_dir()) {
        remove_tree(&child)?;
    }
    let processes = if_present(read_text(dir.join("cgroup.procs")))?.unwrap_or_default();
    for pid in processes.lines().filter_map(|line| Pid::from_raw(line.parse::<u32>().ok()?.try_into().ok()?)) {
        // The process may have exited by itself in the meantime.
        kill_process(pid, Signal::KILL).ok();
    }
    if_present(fs::remove_dir(dir)).map(drop).on("remove", dir)
}
