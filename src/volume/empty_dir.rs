//! emptyDir volumes. They also hold the files of configMap, secret, downwardAPI and projected volumes.

use std::io;
use std::os::unix::fs::{MetadataExt, chown};

use keelet_host::{IoContext, files, mounts};
use keelet_model::{EmptyDirVolumeSource, MEMORY, Pod, ProjectedVolumeKind, Quantity};

use super::error::Error;
use super::mounted::{MetricsProvider, MountedVolume};
use super::plugins::host::VolumeHost;
use super::pod_dirs::PodVolumeDir;

/// How the directory of one emptyDir is to be made.
pub struct EmptyDirSpec {
    /// The type and options of the volume's own filesystem. Without one, the volume lies on the node's disk.
    filesystem: Option<(&'static str, String)>,
    pub fs_group: Option<u32>,
}

impl EmptyDirSpec {
    pub fn new(source: &EmptyDirVolumeSource, pod: &Pod, host: &VolumeHost) -> Result<Self, Error> {
        let filesystem = match source.medium.as_str() {
            "" => None,
            "Memory" => Some(tmpfs(source.size_limit.as_ref(), pod, host)),
            medium => Some(("hugetlbfs", format!("pagesize={}", page_size(medium, pod)?))),
        };
        Ok(Self { filesystem, fs_group: pod.spec.security_context.fs_group })
    }

    /// Returns the spec of the directory that holds projected files. Only a ConfigMap's files go to disk; all others
    /// stay in memory.
    pub fn for_files(kind: ProjectedVolumeKind, pod: &Pod, host: &VolumeHost) -> Self {
        let filesystem = (kind != ProjectedVolumeKind::ConfigMap).then(|| tmpfs(None, pod, host));
        Self { filesystem, fs_group: pod.spec.security_context.fs_group }
    }

    pub fn set_up(&self, volume_dir: &PodVolumeDir) -> io::Result<MountedVolume> {
        let dir = volume_dir.dir();
        let marker = volume_dir.marker_dir().join("ready");
        // The mode and owner are set only once, because the pod may change them afterwards.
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
            files::make_dirs(&volume_dir.marker_dir(), 0o750)?;
            files::write(&marker, b"", 0o644)?;
        }
        Ok(self.mounted(volume_dir))
    }

    pub fn mounted(&self, volume_dir: &PodVolumeDir) -> MountedVolume {
        let metrics_provider =
            if self.filesystem.is_some() { MetricsProvider::StatFs } else { MetricsProvider::DiskUsage };
        MountedVolume { path: volume_dir.dir(), relabel: true, metrics_provider, ..MountedVolume::default() }
    }
}

/// Returns the type and options of a tmpfs that is no larger than the size limit, the pod's memory or the node's.
fn tmpfs(size_limit: Option<&Quantity>, pod: &Pod, host: &VolumeHost) -> (&'static str, String) {
    let bounds = [size_limit.map(Quantity::value), pod.limit(MEMORY), Some(host.allocatable.get(MEMORY))];
    let size = bounds.into_iter().flatten().filter(|bytes| *bytes > 0).min().map(|bytes| format!("size={bytes}"));
    let options: Vec<String> = size.into_iter().chain(host.forbid_swap.then(|| "noswap".into())).collect();
    ("tmpfs", options.join(","))
}

/// Returns the page size in bytes. The medium is `HugePages` or `HugePages-SIZE`, and has to select exactly one size
/// that the pod requests.
fn page_size(medium: &str, pod: &Pod) -> Result<i64, Error> {
    let invalid = |problem: &str| Error::Invalid(format!("medium {medium:?} {problem}"));
    let wanted = match medium.strip_prefix("HugePages").ok_or_else(|| invalid("is unknown"))? {
        "" => None,
        size => Some(
            size.trim_start_matches('-')
                .parse::<Quantity>()
                .map_err(|error| Error::Invalid(error.to_string()))?
                .value(),
        ),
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
