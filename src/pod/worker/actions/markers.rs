//! What keelet has begun with a container and the runtime cannot tell, kept so that it outlasts a restart of keelet.
//!
//! Each marker is an empty file, `pods/UID/pending/ID.KIND`. A container without one needs nothing more, so those that
//! the kubelet or an earlier keelet started are left alone. The files are not synced, as no container outlasts a power
//! cut.

use std::io;
use std::path::{Path, PathBuf};

use keelet_host::{blocking, files};
use tracing::warn;

use super::ActionRunner;
use crate::pod::observed_state::{Marker, Markers};

impl Marker {
    const ALL: [Self; 4] = [Self::PostStart, Self::Stop, Self::Restart, Self::Reset];

    fn extension(self) -> &'static str {
        match self {
            Self::PostStart => "post-start",
            Self::Stop => "stop",
            Self::Restart => "restart",
            Self::Reset => "reset",
        }
    }

    fn path(self, dir: &Path, id: &str) -> PathBuf {
        dir.join(format!("{}.{}", id.replace('/', ""), self.extension()))
    }
}

fn read(dir: &Path) -> io::Result<Markers> {
    let names = match files::names_in(dir) {
        // A stray file among the pods' directories is removed by a worker too.
        Err(error) if error.kind() == io::ErrorKind::NotADirectory => Vec::new(),
        other => other?,
    };
    let mut markers = Markers::new();
    for marker in Marker::ALL {
        let ids = names.iter().filter_map(|name| name.strip_suffix(marker.extension())?.strip_suffix('.'));
        markers.extend(ids.map(|id| (id.to_owned(), marker)));
    }
    Ok(markers)
}

fn write(dir: &Path, id: &str, marker: Marker) -> io::Result<()> {
    files::make_dirs(dir, 0o750)?;
    files::write(&marker.path(dir, id), b"", 0o600).map(drop)
}

impl ActionRunner {
    fn marker_dir(&self) -> PathBuf {
        self.runtime.generator.config.paths.pod(&self.pod.meta.uid).join("pending")
    }

    pub async fn markers(&self) -> io::Result<Markers> {
        let dir = self.marker_dir();
        blocking(move || read(&dir)).await
    }

    /// A full disk must not keep a container from starting or stopping, so a failure is only logged.
    pub async fn mark(&self, id: &str, marker: Marker) {
        let dir = self.marker_dir();
        let id = id.to_owned();
        if let Err(error) = blocking(move || write(&dir, &id, marker)).await {
            warn!(pod = %self.pod, %error, "a restart of keelet would now forget a container's hook or stop");
        }
    }

    /// Marks the containers in the given order, so that a crash in between leaves the last ones unmarked.
    pub async fn mark_reset(&self, ids: &[String]) {
        for id in ids {
            self.mark(id, Marker::Reset).await;
        }
    }

    pub async fn unmark(&self, id: &str, marker: Marker) -> io::Result<()> {
        let path = marker.path(&self.marker_dir(), id);
        blocking(move || files::remove_file(&path)).await
    }

    /// The paths of all the markers that a container may have.
    pub fn marker_files(&self, id: &str) -> [PathBuf; 4] {
        Marker::ALL.map(|marker| marker.path(&self.marker_dir(), id))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stop_outranks_a_hook_and_other_files_mean_nothing() {
        let pod = tempfile::tempdir().unwrap();
        let dir = pod.path().join("pending");
        assert_eq!(read(&dir).unwrap(), Markers::new());
        for (id, marker) in [("a", Marker::PostStart), ("b", Marker::Restart), ("b", Marker::PostStart)] {
            write(&dir, id, marker).unwrap();
        }
        std::fs::write(dir.join("c.nonstop"), "").unwrap();
        assert_eq!(read(&dir).unwrap(), [("a".into(), Marker::PostStart), ("b".into(), Marker::Restart)].into());
        assert_eq!(read(&dir.join("c.nonstop/pending")).unwrap(), Markers::new());
    }
}
