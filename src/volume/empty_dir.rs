//! emptyDir volumes, which also carry the files of the volumes that come from the API.

use std::io;
use std::os::unix::fs::{MetadataExt, chown};

use keelet_host::{IoContext, files, mounts};
use keelet_model::{EmptyDir, FilesKind, MEMORY, Pod, Quantity};

use super::layout::Place;
use super::stats::Meter;
use super::{Error, Mounted, Volumes};

pub struct Spec {
    /// The type and options of its own filesystem. Without one, it lies on the node's disk.
    filesystem: Option<(&'static str, String)>,
    pub fs_group: Option<u32>,
}

impl Spec {
    pub fn new(source: &EmptyDir, pod: &Pod, volumes: &Volumes) -> Result<Self, Error> {
        let filesystem = match source.medium.as_str() {
            "" => None,
            "Memory" => Some(tmpfs(source.size_limit.as_ref(), pod, volumes)),
            medium => Some(("hugetlbfs", format!("pagesize={}", page_size(medium, pod)?))),
        };
        Ok(Self { filesystem, fs_group: pod.spec.security_context.fs_group })
    }

    /// All but a ConfigMap's files stay in memory.
    pub fn for_files(kind: FilesKind, pod: &Pod, volumes: &Volumes) -> Self {
        let filesystem = (kind != FilesKind::ConfigMap).then(|| tmpfs(None, pod, volumes));
        Self { filesystem, fs_group: pod.spec.security_context.fs_group }
    }

    pub fn set_up(&self, place: &Place) -> io::Result<Mounted> {
        let dir = place.dir();
        let marker = place.marker_dir().join("ready");
        // Once it is in use, its mode and owner are the pod's business.
        let mut is_new = !marker.exists() || !dir.exists();
        if is_new {
            files::make_dirs(&dir, 0o750)?;
            files::set_mode(&dir, 0o777)?;
        }
        if let Some((fs_type, options)) = &self.filesystem
            && !mounts::has_own_filesystem(&dir)?
        {
            files::remove_file(&marker)?;
            mounts::mount_virtual(fs_type, &dir, options)?;
            is_new = true;
        }
        if is_new {
            if let Some(group) = self.fs_group {
                chown(&dir, None, Some(group)).on("set the group of", &dir)?;
                files::set_mode(&dir, dir.metadata().on("inspect", &dir)?.mode() | 0o2770)?;
            }
            files::make_dirs(&place.marker_dir(), 0o750)?;
            files::write(&marker, b"", 0o644)?;
        }
        Ok(self.mounted(place))
    }

    pub fn mounted(&self, place: &Place) -> Mounted {
        let meter = if self.filesystem.is_some() { Meter::Filesystem } else { Meter::Walk };
        Mounted { path: place.dir(), relabel: true, meter, ..Mounted::default() }
    }
}

/// No larger than the pod's memory, or the node's.
fn tmpfs(size_limit: Option<&Quantity>, pod: &Pod, volumes: &Volumes) -> (&'static str, String) {
    let bounds = [size_limit.map(Quantity::value), pod.limit(MEMORY), Some(volumes.allocatable.get(MEMORY))];
    let size = bounds.into_iter().flatten().filter(|bytes| *bytes > 0).min().map(|bytes| format!("size={bytes}"));
    let options: Vec<String> = size.into_iter().chain(volumes.forbid_swap.then(|| "noswap".into())).collect();
    ("tmpfs", options.join(","))
}

/// The medium is `HugePages` or `HugePages-SIZE`, and has to single out one size that the pod requests.
fn page_size(medium: &str, pod: &Pod) -> Result<i64, Error> {
    let invalid = |problem: &str| Error::Invalid(format!("medium {medium:?} {problem}"));
    let wanted = match medium.strip_prefix("HugePages").ok_or_else(|| invalid("is unknown"))? {
        "" => None,
        size => Some(size.trim_start_matches('-').parse::<Quantity>().map_err(Error::Invalid)?.value()),
    };
    let requested = pod.requests().huge_pages().into_keys().filter(|size| wanted.is_none_or(|wanted| wanted == *size));
    match requested.collect::<Vec<_>>()[..] {
        [size] => Ok(size),
        [] => Err(invalid("needs a request for huge pages of that size")),
        _ => Err(invalid("is ambiguous, because the pod requests several sizes; write HugePages-SIZE")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn huge_page_media_follow_the_requests() {
        let one = Pod::sample("containers: [{resources: {limits: {hugepages-2Mi: 4Mi}}}]");
        let two = Pod::sample("containers: [{resources: {limits: {hugepages-2Mi: 4Mi, hugepages-1Gi: 1Gi}}}]");
        assert_eq!(
            (page_size("HugePages", &one).unwrap(), page_size("HugePages-1Gi", &two).unwrap()),
            (2 << 20, 1 << 30)
        );
        for (medium, pod) in [("HugePages", &two), ("HugePages-1Gi", &one), ("Tape", &one)] {
            assert!(page_size(medium, pod).is_err(), "{medium}");
        }
    }
}
