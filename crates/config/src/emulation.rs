//! Which Kubernetes release this node is, and the file that keeps that choice.

use std::io;
use std::path::{Path, PathBuf};

use keelet_host::{IoContext, files, if_present};
use serde::{Deserialize, Serialize};
use tokio::sync::SetOnce;

use crate::{Error, Options, Release};

/// The release that a process behaves as.
#[derive(Debug, Default)]
pub struct Emulation {
    /// What `--emulated-version`, a ConfigMap or else the stored choice asks for. It is `None` at a node's first start.
    pub wanted: Option<Release>,
    settled: SetOnce<Release>,
}

#[derive(Deserialize, Serialize)]
struct StoredChoice {
    version: u32,
    release: String,
}

impl Emulation {
    /// A stored choice that cannot be read is made anew from what the Node reports, so it only gives a warning.
    pub fn load(
        options: &Options,
        from_config_map: Option<Release>,
        warnings: &mut Vec<String>,
    ) -> Result<Self, Error> {
        let from_flag = options.emulated_version.as_deref().map(str::parse).transpose();
        let from_flag = from_flag.map_err(|error| Error::new("--emulated-version", error))?;
        let stored = || {
            read(options.root_dir()).unwrap_or_else(|error| {
                warnings.extend((error.kind() != io::ErrorKind::PermissionDenied).then(|| error.to_string()));
                None
            })
        };
        Ok(Self { wanted: from_flag.or(from_config_map).or_else(stored), settled: SetOnce::new() })
    }

    /// Until the API server has answered, this is the wanted release, or else the oldest.
    pub fn release(&self) -> Release {
        self.known_release().unwrap_or(Release::OLDEST)
    }

    /// This is `None` at a node's first start, until the API server has answered.
    pub fn known_release(&self) -> Option<Release> {
        self.settled.get().copied().or(self.wanted)
    }

    /// Whatever asks only once for a gate that differs between releases has to wait for this first.
    pub async fn wait_until_known(&self) {
        if self.wanted.is_none() {
            self.settled.wait().await;
        }
    }

    /// Fixes the release for the rest of the process's life.
    pub fn settle(&self, release: Release) {
        self.settled.set(release).ok();
    }

    /// Makes the release the one that later starts take. This blocks.
    pub fn store(&self, root_dir: &Path) -> io::Result<()> {
        if read(root_dir).is_ok_and(|stored| stored == Some(self.release())) {
            return Ok(());
        }
        let choice = StoredChoice { version: 1, release: self.release().to_string() };
        files::write_durably(&path(root_dir), &serde_json::to_vec(&choice)?, 0o644)
    }
}

fn path(root_dir: &Path) -> PathBuf {
    root_dir.join("keelet/release.json")
}

fn read(root_dir: &Path) -> io::Result<Option<Release>> {
    let path = path(root_dir);
    let Some(bytes) = if_present(std::fs::read(&path)).on("read", &path)? else { return Ok(None) };
    let choice = serde_json::from_slice::<StoredChoice>(&bytes).on("read", &path)?;
    Ok(Release::nearest_to(&choice.release))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Config;
    use crate::flags::Flags;

    #[test]
    fn the_flag_beats_a_config_map_which_beats_the_stored_choice() {
        let root = tempfile::tempdir().unwrap();
        std::fs::create_dir(root.path().join("keelet")).unwrap();
        let wanted = |flag: &str, from_config_map: &str| {
            let options = Options::of(&Flags::sample(&format!("--root-dir={} {flag}", root.path().display()))).unwrap();
            let emulation = Emulation::load(&options, from_config_map.parse().ok(), &mut Vec::new()).unwrap();
            emulation.wanted.map(Release::minor)
        };
        assert_eq!(wanted("", ""), None);
        Config::sample("--emulated-version=1.35").emulation.store(root.path()).unwrap();
        assert_eq!(std::fs::read_to_string(path(root.path())).unwrap(), r#"{"version":1,"release":"1.35"}"#);
        let chosen = [wanted("", ""), wanted("", "1.36"), wanted("--emulated-version=1.34", "1.36")];
        assert_eq!(chosen, [Some(35), Some(36), Some(34)]);

        std::fs::write(path(root.path()), "{").unwrap();
        let config = Config::sample(&format!("--root-dir={}", root.path().display()));
        assert_eq!(config.emulation.wanted, None);
        assert!(config.warnings.iter().any(|warning| warning.contains("release.json")), "{:?}", config.warnings);
    }
}
