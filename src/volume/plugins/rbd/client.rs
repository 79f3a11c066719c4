//! Runs Ceph's programs `rbd`, `rados` and `ceph` with one pod's credentials. The key is never among their arguments.

use std::io;
use std::time::Duration;

use keelet_host::process::tool::{Tool, ToolLockFile, ToolOutput};
use keelet_model::RbdVolumeSource;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::error::RbdError;
use crate::volume::error::Error;
use crate::volume::mount_request::MountRequest;
use crate::volume::plugins::context::VolumeContext;

/// How long the programs and the kernel look for a monitor that answers, and the kernel waits for an image's lock.
const TIMEOUT_SECONDS: u32 = 20;
/// The deadline for a call to the OSDs, which hangs if the monitors answer and the OSDs do not.
const DEADLINE: Duration = Duration::from_secs(28);
/// `ceph` is a Python program, and starts slowly on a busy node.
const COMMAND_DEADLINE: Duration = Duration::from_secs(90);

/// Reaches one image with one key. The type has no `Debug`, so that the key cannot reach a log.
#[derive(Clone)]
pub struct CephClient {
    pub source: RbdVolumeSource,
    key: Option<String>,
}

/// An entry in the output of `rbd lock list`.
#[derive(Debug, Deserialize)]
pub struct ImageLock {
    pub id: String,
    pub locker: String,
    pub address: String,
}

/// An entry in the output of `ceph osd blocklist ls`.
#[derive(Debug, Deserialize)]
pub struct BlocklistEntry {
    pub addr: String,
    pub until: String,
}

impl CephClient {
    pub async fn new(context: &VolumeContext, source: &RbdVolumeSource, request: &MountRequest) -> Result<Self, Error> {
        let secret = context.host.secret(source.secret_ref.as_ref(), request).await?;
        let entry = secret.data.get("key").or(secret.data.values().next());
        let key = source.secret_ref.as_ref().map(|reference| {
            entry.and_then(|entry| parse_key(entry)).ok_or_else(|| RbdError::NoKey { secret: reference.name.clone() })
        });
        Ok(Self { source: source.clone(), key: key.transpose()? })
    }

    /// Returns the image's name as `POOL/IMAGE`.
    pub fn image(&self) -> String {
        format!("{}/{}", self.source.pool, self.source.image)
    }

    /// Returns a client with the same credentials for another image.
    pub fn for_image(&self, pool: &str, image: &str) -> Self {
        Self {
            source: RbdVolumeSource { pool: pool.into(), image: image.into(), ..self.source.clone() },
            key: self.key.clone(),
        }
    }

    fn connect(&self, tool: Tool) -> Tool {
        let RbdVolumeSource { user, monitors, keyring, .. } = &self.source;
        let tool = tool.args([
            format!("--id={user}"),
            format!("--mon_host={}", monitors.join(",")),
            format!("--client_mount_timeout={TIMEOUT_SECONDS}"),
            "--log_to_stderr=false".into(),
            "--err_to_stderr=false".into(),
        ]);
        match &self.key {
            Some(key) => tool.arg("--keyfile=/proc/self/fd/0").input(key.as_bytes()).redacting([key.clone()]),
            None => tool.arg(format!("--keyring={keyring}")),
        }
    }

    fn rbd(&self, tool: Tool, action: &[&str]) -> Tool {
        let RbdVolumeSource { pool, image, .. } = &self.source;
        self.connect(tool.args(action).args([format!("--pool={pool}"), format!("--image={image}")]))
    }

    pub async fn rados(&self, action: &[&str]) -> io::Result<String> {
        let tool = self.connect(Tool::new("rados").arg(format!("--pool={}", self.source.pool)));
        tool.args(action).killed_after(DEADLINE).run().await
    }

    async fn query<T: DeserializeOwned>(&self, action: &[&str]) -> Result<T, RbdError> {
        let RbdVolumeSource { user, monitors, .. } = &self.source;
        let outcome = self.rbd(Tool::new("rbd"), action).arg("--format=json").killed_after(DEADLINE).outcome().await;
        let remedy = match outcome.as_ref().map(|outcome| outcome.code) {
            Ok(Some(libc::EPERM | libc::EACCES)) => format!("; check the key of client.{user}"),
            // After one monitor's refusal, `rbd` goes on waiting for a dead one.
            Ok(Some(libc::ETIMEDOUT)) => {
                let monitors = monitors.join(",");
                format!("; no monitor answers at {monitors}, or if one does, check the key of client.{user}")
            }
            _ => String::new(),
        };
        let answer = outcome.and_then(|outcome| Ok(serde_json::from_str(&outcome.require_exit_code(&[0])?)?));
        answer.map_err(|cause| RbdError::Open { image: self.image(), cause, remedy })
    }

    /// The ID is empty for an image of format 1.
    pub async fn image_id(&self) -> Result<String, RbdError> {
        #[derive(Deserialize)]
        struct Info {
            id: Option<String>,
        }
        Ok(self.query::<Info>(&["info"]).await?.id.unwrap_or_default())
    }

    pub async fn watchers(&self) -> Result<Vec<String>, RbdError> {
        #[derive(Deserialize)]
        struct Status {
            watchers: Vec<Watcher>,
        }
        #[derive(Deserialize)]
        struct Watcher {
            address: String,
        }
        Ok(self.query::<Status>(&["status"]).await?.watchers.into_iter().map(|watcher| watcher.address).collect())
    }

    pub async fn locks(&self) -> Result<Vec<ImageLock>, RbdError> {
        self.query(&["lock", "list"]).await
    }

    /// Breaks a lock. `rbd` is told not to blocklist the lock's owner, which would cut a longer entry down to an hour.
    pub async fn remove_lock(&self, lock: &ImageLock) -> io::Result<()> {
        let remove = |word: &str| {
            let tool = self.rbd(Tool::new("rbd"), &["lock", "remove"]).arg(format!("--rbd_{word}_on_break_lock=false"));
            tool.args([&lock.id, &lock.locker]).killed_after(DEADLINE).run()
        };
        match remove("blocklist").await {
            // Ceph 15 says "blacklist".
            Err(error) => remove("blacklist").await.map(drop).map_err(|_| error),
            Ok(_) => Ok(()),
        }
    }

    async fn blocklist(&self, action: &[&str]) -> io::Result<ToolOutput> {
        let run = |word: &str| {
            // Unlike the other programs, it does not start without a configuration file.
            let tool = self.connect(Tool::new("ceph").arg("--conf=/dev/null"));
            tool.args(["osd", word]).args(action).killed_after(COMMAND_DEADLINE).outcome()
        };
        match run("blocklist").await? {
            // The monitors of Ceph 15 say "blacklist".
            outcome if outcome.code == Some(libc::EINVAL) => run("blacklist").await,
            outcome => Ok(outcome),
        }
    }

    pub async fn add_to_blocklist(&self, address: &str, seconds: u64) -> io::Result<()> {
        self.blocklist(&["add", address, &seconds.to_string()]).await?.require_exit_code(&[0]).map(drop)
    }

    pub async fn blocklist_entries(&self) -> io::Result<Vec<BlocklistEntry>> {
        let listed = self.blocklist(&["ls", "--format=json"]).await?.require_exit_code(&[0])?;
        // A second list follows the first, with ranges of addresses.
        Ok(Vec::deserialize(&mut serde_json::Deserializer::from_str(&listed))?)
    }

    pub async fn map(&self, tool_lock: &ToolLockFile, read_only: bool) -> io::Result<()> {
        // noudev: the kernel makes the device's node itself.
        // noshare: mappings would share a client, and blocklisting it for one image would fail them all.
        // `exclusive` is absent because it never yields the lock, which `rbd resize` and snapshots need.
        let options =
            format!("--options=noudev,noshare,mount_timeout={TIMEOUT_SECONDS},lock_timeout={TIMEOUT_SECONDS}");
        let tool = self.rbd(tool_lock.tool("rbd"), &["map"]).arg(options).args(read_only.then_some("--read-only"));
        tool.run().await.map(drop)
    }
}

/// Accepts a bare key, with or without a newline, or a keyring with exactly one entry.
fn parse_key(entry: &[u8]) -> Option<String> {
    let text = str::from_utf8(entry).ok()?.trim_start_matches('\u{feff}');
    let mut listed = text.lines().filter_map(|line| line.split_once('=').filter(|(name, _)| name.trim() == "key"));
    let key = listed.next().filter(|_| listed.next().is_none()).map_or(text, |(_, key)| key).trim();
    (!key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || "+/=".contains(c))).then(|| key.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_may_come_as_people_save_it() {
        for saved in
            ["AQB+/w==", "AQB+/w==\n", "\u{feff}AQB+/w==\r\n", "[client.a]\n\tkey = AQB+/w==\n\tcaps mon = \"r\"\n"]
        {
            assert_eq!(parse_key(saved.as_bytes()).as_deref(), Some("AQB+/w=="), "{saved:?}");
        }
        for rubbish in ["", "two words", "[a]\nkey = AQ==\n[b]\nkey = AR==\n"] {
            assert_eq!(parse_key(rubbish.as_bytes()), None, "{rubbish:?}");
        }
    }
}
