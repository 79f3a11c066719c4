//! Stores issued certificates under `--cert-dir` as upstream does: one dated file each, and a link to the current one.

use std::io;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use keelet_host::{IoContext, files};

use crate::client::credentials::Identity;

/// The files of either the client certificate or the serving certificate.
#[derive(Clone)]
pub struct Store {
    dir: PathBuf,
    /// Either `client` or `server`, as it appears in the file names.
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

    /// A damaged certificate counts as missing, so that it gets replaced.
    pub fn current(&self) -> Option<Identity> {
        Identity::read(&self.current_path(), &self.current_path()).ok()
    }

    /// Saves a certificate with its key, and switches the link to it atomically.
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
