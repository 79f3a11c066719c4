//! Issued certificates under `--cert-dir`, laid out as upstream's: a dated file each, and a link to the current one.

use std::io;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use keelet_host::{IoContext, files};

use super::Identity;

#[derive(Clone)]
pub struct Store {
    dir: PathBuf,
    /// `client` or `server`.
    role: &'static str,
}

impl Store {
    pub fn new(dir: &Path, role: &'static str) -> Self {
        Self { dir: dir.into(), role }
    }

    fn file(&self, label: impl std::fmt::Display) -> PathBuf {
        self.dir.join(format!("kubelet-{}-{label}.pem", self.role))
    }

    pub fn current_path(&self) -> PathBuf {
        self.file("current")
    }

    /// A damaged one counts as none, and so is replaced.
    pub fn current(&self) -> Option<Identity> {
        Identity::read(&self.current_path(), &self.current_path()).ok()
    }

    /// `pem` holds the certificate and its key.
    pub fn save(&self, pem: &[u8]) -> io::Result<()> {
        let dated = self.file(Timestamp::now().strftime("%Y-%m-%d-%H-%M-%S"));
        let link = self.file("updated");
        files::make_dirs(&self.dir, 0o755)?;
        files::write_durably(&dated, pem, 0o600)?;
        files::remove_file(&link)?;
        std::os::unix::fs::symlink(&dated, &link).on("create", &link)?;
        files::rename_durably(&link, &self.current_path())
    }
}
