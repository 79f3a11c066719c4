//! The kubelet's checkpoint files. keelet keeps their format, so that either agent can follow the other.

use std::io;
use std::path::PathBuf;

use keelet_host::{IoContext, blocking, files, if_present};
use serde::de::DeserializeOwned;
use tokio::sync::Mutex;
use tracing::warn;

/// A JSON file that is replaced durably whenever its content changes.
pub struct Checkpoint {
    path: PathBuf,
    /// The content that was last written. The lock keeps writes in order.
    written: std::sync::Arc<Mutex<String>>,
}

impl Checkpoint {
    pub fn new(path: PathBuf) -> Self {
        Self { path, written: Default::default() }
    }

    /// Returns `None` if the file is missing or damaged. A damaged file is renamed to `NAME.damaged`.
    pub fn load<T: DeserializeOwned>(&self, is_valid: impl Fn(&T) -> bool) -> io::Result<Option<T>> {
        let Some(bytes) = if_present(std::fs::read(&self.path)).on("read", &self.path)? else { return Ok(None) };
        let content = serde_json::from_slice(&bytes).ok().filter(is_valid);
        if content.is_none() {
            let damaged_path = self.path.with_added_extension("damaged");
            std::fs::rename(&self.path, &damaged_path).on("set aside", &self.path)?;
            warn!(file = %damaged_path.display(), "set a damaged checkpoint aside; it is rebuilt from the running containers");
        }
        Ok(content)
    }

    pub fn remove(&self) -> io::Result<()> {
        files::remove_file(&self.path)
    }

    /// Writes what `render` returns, unless that is unchanged. `render` runs under the lock, so that an older state
    /// never overwrites a newer one.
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

/// Formats a list as Go prints it. The kubelet's checksums are hashes of such text.
pub fn go_list(items: impl IntoIterator<Item = impl ToString>) -> String {
    format!("[{}]", items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(" "))
}

/// Formats a map as Go prints it. The entries must be sorted by key.
pub fn go_map<K: std::fmt::Display>(entries: impl IntoIterator<Item = (K, String)>) -> String {
    format!("map{}", go_list(entries.into_iter().map(|(key, value)| format!("{key}:{value}"))))
}

/// Generators of input for the property tests of the checkpoints' parsers.
#[cfg(test)]
pub(super) mod fuzzing {
    use proptest::prelude::*;
    use proptest::sample::Index;

    /// Yields `valid` with one to three bytes replaced, and sometimes arbitrary bytes.
    pub fn damaged(valid: &'static str) -> impl Strategy<Value = Vec<u8>> {
        // Digits and letters often leave the JSON well-formed, so that the checksum is what has to notice.
        let byte = prop_oneof![b'0'..=b'9', b'a'..=b'z', any::<u8>()];
        let mutated = prop::collection::vec((any::<Index>(), byte), 1..4).prop_map(move |changes| {
            let mut bytes = valid.as_bytes().to_vec();
            for (position, byte) in changes {
                *position.get_mut(&mut bytes) = byte;
            }
            bytes
        });
        prop_oneof![9 => mutated, 1 => any::<Vec<u8>>()]
    }
}
