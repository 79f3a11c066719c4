//! The kubelet's checkpoint files. keelet keeps their format, so that either agent can follow the other.

use std::io;
use std::path::PathBuf;

use keelet_host::{IoContext, blocking, files, if_present};
use serde::de::DeserializeOwned;
use tokio::sync::Mutex;
use tracing::warn;

pub struct Checkpoint {
    path: PathBuf,
    /// What the file holds. The lock keeps writes in order.
    written: std::sync::Arc<Mutex<String>>,
}

impl Checkpoint {
    pub fn new(path: PathBuf) -> Self {
        Self { path, written: Default::default() }
    }

    /// `None` if it is missing, or damaged. A damaged one is set aside.
    pub fn load<T: DeserializeOwned>(&self, is_sound: impl Fn(&T) -> bool) -> io::Result<Option<T>> {
        let Some(bytes) = if_present(std::fs::read(&self.path)).on("read", &self.path)? else { return Ok(None) };
        let content = serde_json::from_slice(&bytes).ok().filter(is_sound);
        if content.is_none() {
            let aside = self.path.with_added_extension("damaged");
            std::fs::rename(&self.path, &aside).on("set aside", &self.path)?;
            warn!(file = %aside.display(), "set a damaged checkpoint aside; it is rebuilt from the running containers");
        }
        Ok(content)
    }

    pub fn remove(&self) -> io::Result<()> {
        files::remove_file(&self.path)
    }

    /// `render` is called when it is our turn, so that an older state never follows a newer one.
    pub async fn save(&self, render: impl FnOnce() -> String) -> io::Result<()> {
        let mut written = self.written.clone().lock_owned().await;
        let path = self.path.clone();
        let text = render();
        if *written == text {
            return Ok(());
        }
        blocking(move || files::write_durably(&path, text.as_bytes(), 0o600).map(|()| *written = text)).await
    }
}

/// A list as Go prints it. Checksums are taken of such prints.
pub fn go_list(items: impl IntoIterator<Item = impl ToString>) -> String {
    format!("[{}]", items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(" "))
}

pub fn go_map<K: std::fmt::Display>(entries: impl IntoIterator<Item = (K, String)>) -> String {
    format!("map{}", go_list(entries.into_iter().map(|(key, value)| format!("{key}:{value}"))))
}
