//! Keeps an image's earlier writers from writing again.
//!
//! A watch lapses when its node loses Ceph, and the kernel gives up an exclusive lock whenever it is asked, so neither
//! tells who may still write. Each writable mapping is therefore recorded as a holder before anything is written
//! through it, in an extended attribute of the image's header object. Unlike the image's metadata, that is not copied
//! to clones, and needs no lock. Whoever finds a holder that no longer watches the image blocklists it before going on.
//!
//! A node records itself first and then looks for others, so of two that start at once, at least one sees the other.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use jiff::{SignedDuration, Timestamp};
use keelet_host::blocking;
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::client::{BlocklistEntry, CephClient, ImageLock};
use super::error::{BLOCKLIST_SECONDS, RbdError};
use super::mappings;
use super::mappings::Mapping;
use crate::volume::error::Error;

/// The prefix of a holder's attribute, which is followed by the holder's address and nonce.
const ATTRIBUTE: &str = "keelet.holder.";
/// Where Ceph keeps an image's locks.
const LOCK_ATTRIBUTE: &str = "lock.rbd_lock";
/// How long a blocklist entry that an operator has made must still last, for keelet to rely on it.
const SHORTEST_ENTRY: SignedDuration = SignedDuration::from_hours(365 * 24);

/// The value of a holder's attribute.
#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct HolderDetails {
    node: String,
    /// The pools and names of the other images that its client serves. A mapping made with `noshare` has none.
    shared_with: Vec<(String, String)>,
}

/// An image's header object, as one pod's key reaches it.
#[derive(Clone)]
pub struct ImageHeader {
    client: CephClient,
    object: String,
}

/// A mapping of this node that is recorded in Ceph. It keeps the key, which cannot be read once the pod has gone.
pub struct Holder {
    header: ImageHeader,
    address: String,
}

impl Holder {
    /// Removes the record after the mapping has ended. A failure is harmless: the next node blocklists a client that
    /// has gone.
    pub async fn remove(self) {
        if let Err(error) = self.header.remove(&self.address).await {
            warn!(image = self.header.client.image(), %error, "the image still names this node as its holder");
        }
    }
}

impl ImageHeader {
    pub fn new(client: &CephClient, image_id: &str) -> Self {
        let object = match image_id {
            "" => format!("{}.rbd", client.source.image),
            id => format!("rbd_header.{id}"),
        };
        Self { client: client.clone(), object }
    }

    /// Records the mapping as a holder of the image. This is a write, so it also proves that the key may write.
    pub async fn record(&self, mapping: &Mapping, node: &str) -> Result<Holder, Error> {
        let mut others = blocking(mappings::all).await?;
        others.retain(|other| other.client == mapping.client && other.image_id != mapping.image_id);
        let shared_with = others.into_iter().map(|other| (other.pool, other.image)).collect();
        let details = serde_json::json!(HolderDetails { node: node.into(), shared_with }).to_string();
        let name = format!("{ATTRIBUTE}{}", mapping.client);
        self.client.rados(&["setxattr", &self.object, &name, &details]).await.map_err(|cause| {
            RbdError::RecordHolder { image: self.client.image(), user: self.client.source.user.clone(), cause }
        })?;
        Ok(Holder { header: self.clone(), address: mapping.client.clone() })
    }

    async fn remove(&self, address: &str) -> std::io::Result<()> {
        self.client.rados(&["rmxattr", &self.object, &format!("{ATTRIBUTE}{address}")]).await.map(drop)
    }

    /// Leaves `own` as the only client that can write, or fails. Returns the addresses that it has blocklisted.
    /// `ended` is a client of this node whose mapping is known to be gone, as after a reboot.
    pub async fn fence_others(&self, own: Option<&Mapping>, ended: Option<&str>) -> Result<Vec<String>, Error> {
        let attributes = self.client.rados(&["listxattr", &self.object]).await?;
        let recorded: BTreeSet<&str> = attributes.lines().filter_map(|name| name.strip_prefix(ATTRIBUTE)).collect();
        let has_locks = attributes.lines().any(|name| name == LOCK_ATTRIBUTE);
        let mut locks = if has_locks { self.client.locks().await? } else { Vec::new() };
        locks.retain(is_exclusive_lock);
        // The watchers come last, or a node that has only just mapped the image would seem to have lost its watch.
        ensure_sole_watcher(&self.client, &self.client.watchers().await?, own)?;

        let mut holders = recorded.clone();
        holders.extend(locks.iter().map(|lock| lock.address.as_str()));
        holders.retain(|address| is_one_client(address) && own.is_none_or(|own| own.client != *address));
        let mut blocklisted = Vec::new();
        for address in holders {
            let lock = locks.iter().find(|lock| lock.address == address);
            if Some(address) != ended {
                // A lock ends with its mapping, but a record may have been left behind.
                if lock.is_none() {
                    self.ensure_serves_no_other(address).await?;
                }
                self.blocklist(address).await?;
                blocklisted.push(address.to_owned());
            }
            // The kernel would break the lock itself, and in doing so cut the entry down to an hour.
            if let Some(lock) = lock {
                self.client.remove_lock(lock).await?;
            }
            if recorded.contains(address) {
                self.remove(address).await?;
            }
        }
        Ok(blocklisted)
    }

    /// Blocklisting a client fails all of its images, so one that is seen at work on another is left to the operator.
    async fn ensure_serves_no_other(&self, address: &str) -> Result<(), Error> {
        let attribute = format!("{ATTRIBUTE}{address}");
        let details = self.client.rados(&["getxattr", &self.object, &attribute]).await?;
        let HolderDetails { node, shared_with } = serde_json::from_str(&details).unwrap_or_default();
        for (pool, image) in shared_with {
            let other = self.client.for_image(&pool, &image);
            if other.watchers().await.is_ok_and(|watchers| watchers.iter().any(|watcher| watcher == address)) {
                let removal = format!("rados -p {} rmxattr {} {attribute}", self.client.source.pool, self.object);
                let problem =
                    RbdError::SharedClient { image: self.client.image(), node, other: other.image(), removal };
                return Err(problem.into());
            }
        }
        Ok(())
    }

    async fn blocklist(&self, address: &str) -> Result<(), RbdError> {
        let Err(cause) = self.client.add_to_blocklist(address, BLOCKLIST_SECONDS).await else { return Ok(()) };
        let entries = self.client.blocklist_entries().await.unwrap_or_default();
        if entries.iter().any(|entry| is_blocked_by(entry, address, Timestamp::now())) {
            return Ok(());
        }
        let user = self.client.source.user.clone();
        Err(RbdError::Blocklist { image: self.client.image(), address: address.into(), user, cause })
    }
}

/// Fails unless `own` watches the image and nobody else does.
pub fn ensure_sole_watcher(client: &CephClient, watchers: &[String], own: Option<&Mapping>) -> Result<(), RbdError> {
    if own.is_some_and(|own| !watchers.contains(&own.client)) {
        return Err(RbdError::WatchLost { image: client.image() });
    }
    match watchers.iter().find(|watcher| own.is_none_or(|own| own.client != **watcher)) {
        Some(watcher) => Err(RbdError::Watched { image: client.image(), watcher: watcher.clone() }),
        None => Ok(()),
    }
}

/// Whether this is the lock of the image feature `exclusive-lock`. Any other was taken with `rbd lock add`, and its
/// address says nothing about a writer.
fn is_exclusive_lock(lock: &ImageLock) -> bool {
    lock.id.starts_with("auto ")
}

/// Whether this is `IP:PORT/NONCE`. With a nonce of 0, Ceph would blocklist the whole host.
fn is_one_client(address: &str) -> bool {
    address.rsplit_once('/').is_some_and(|(socket, nonce)| {
        socket.parse::<SocketAddr>().is_ok() && nonce.parse::<u32>().is_ok_and(|nonce| nonce != 0)
    })
}

fn is_blocked_by(entry: &BlocklistEntry, address: &str, now: Timestamp) -> bool {
    let whole_host = address.rsplit_once(':').map(|(host, _)| format!("{host}:0/0"));
    let is_lasting = entry.until.parse::<Timestamp>().is_ok_and(|until| until.duration_since(now) >= SHORTEST_ENTRY);
    is_lasting && (entry.addr == address || whole_host.as_ref() == Some(&entry.addr))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_single_client_is_ever_blocklisted() {
        assert!(is_one_client("10.0.0.1:0/4294967295") && is_one_client("[fd00::1]:0/7"));
        for other in ["10.0.0.1:0/0", "10.0.0.1", "10.0.0.0/8", "--help/1", "10.0.0.1:0/1 2", ""] {
            assert!(!is_one_client(other), "{other}");
        }
    }

    #[test]
    fn an_operators_entry_counts_if_it_covers_the_holder_and_lasts() {
        let now = "2026-01-01T00:00:00Z".parse().unwrap();
        let counts = |addr: &str, year: u32| {
            let entry = BlocklistEntry { addr: addr.into(), until: format!("{year}-01-01T01:00:00.489675+0000") };
            is_blocked_by(&entry, "10.0.0.1:0/5", now)
        };
        assert!(counts("10.0.0.1:0/5", 2036) && counts("10.0.0.1:0/0", 2027));
        assert!(!counts("10.0.0.1:0/5", 2026) && !counts("10.0.0.1:0/6", 2036) && !counts("10.0.0.11:0/0", 2036));
    }
}
