//! Allocates ranges of the node's user and group IDs to pods with a user namespace.
//!
//! A pod's range is recorded in its directory, in the kubelet's format, and is free again when that directory is gone.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use keelet_config::Config;
use keelet_host::process::command;
use keelet_host::{IoContext, blocking, files, if_present};
use serde::{Deserialize, Serialize};
use tokio::process::Command;
use tokio::sync::Mutex;

use crate::runtime::cri::IdMapping;

const MAPPINGS_FILE: &str = "userns";
/// All IDs except the first 65536, which are the node's own users, and the last, which means "no ID".
const DEFAULT_POOL: Range<u64> = 1 << 16..u32::MAX as u64;

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct MappingsFile {
    uid_mappings: [Mapping; 1],
    gid_mappings: [Mapping; 1],
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Mapping {
    host_id: u32,
    container_id: u32,
    length: u32,
}

/// Gives each pod a range of IDs that no other pod has.
pub struct UserNamespaceManager {
    config: Arc<Config>,
    /// The IDs to allocate from, which are looked up on first use. The lock also keeps two pods from choosing the same
    /// range.
    pool: Arc<Mutex<Option<Range<u64>>>>,
}

impl UserNamespaceManager {
    pub fn new(config: Arc<Config>) -> Self {
        Self { config, pool: Arc::default() }
    }

    /// Returns the ID mappings of the pod with this UID, and allocates a range if it has none.
    pub(super) async fn mappings_for(&self, uid: &str) -> io::Result<Vec<IdMapping>> {
        let mut guard = self.pool.clone().lock_owned().await;
        let pool = match &*guard {
            Some(pool) => pool.clone(),
            None => guard.insert(subordinate_ids().await?).clone(),
        };
        let pods = self.config.paths.pods();
        let uid = uid.to_owned();
        let length = self.config.kubelet.user_namespaces.ids_per_pod;
        let allocate = move || {
            // The lock is held until the file is written, even if the caller is cancelled.
            let _guard = guard;
            allocate_range(&pods, &uid, pool, length)
        };
        let Mapping { host_id, container_id, length } = blocking(allocate).await?;
        Ok(vec![IdMapping { host_id, container_id, length }])
    }
}

fn allocate_range(pods: &Path, uid: &str, pool: Range<u64>, length: u32) -> io::Result<Mapping> {
    if let Some(existing) = read_mapping(&pods.join(uid))? {
        return Ok(existing);
    }
    // A record that cannot be read may hold any range, so none is safe to give out.
    let others = files::names_in(pods)?.into_iter().map(|other| pods.join(other)).filter(|dir| dir.is_dir());
    let taken: Vec<Mapping> = others.filter_map(|dir| read_mapping(&dir).transpose()).collect::<io::Result<_>>()?;
    let size = u64::from(length);
    let overlaps = |start: u64, other: &Mapping| {
        start < u64::from(other.host_id) + u64::from(other.length) && u64::from(other.host_id) < start + size
    };
    let mut starts =
        (pool.start.next_multiple_of(size)..pool.end).step_by(length as usize).filter(|start| start + size <= pool.end);
    let free = starts
        .find(|start| !taken.iter().any(|other| overlaps(*start, other)))
        .and_then(|start| u32::try_from(start).ok());
    let host_id = free
        .ok_or_else(|| io::Error::other("no range of user IDs is free; give the user kubelet more in /etc/subuid"))?;

    let mapping = Mapping { host_id, container_id: 0, length };
    files::make_dirs(&pods.join(uid), 0o750)?;
    files::write_durably(
        &pods.join(uid).join(MAPPINGS_FILE),
        &serde_json::to_vec(&MappingsFile { uid_mappings: [mapping], gid_mappings: [mapping] })?,
        0o600,
    )?;
    Ok(mapping)
}

fn read_mapping(pod_dir: &Path) -> io::Result<Option<Mapping>> {
    let path = pod_dir.join(MAPPINGS_FILE);
    let Some(bytes) = if_present(fs::read(&path)).on("read", &path)? else { return Ok(None) };
    Ok(Some(serde_json::from_slice::<MappingsFile>(&bytes).on("read", &path)?.uid_mappings[0]))
}

/// Returns the subordinate IDs of the user `kubelet`, or the default pool if the node lacks that user or `getsubids`.
async fn subordinate_ids() -> io::Result<Range<u64>> {
    let run = async |program: &str, arguments: &[&str]| {
        command::query(Command::new(program).args(arguments), b"", Duration::from_secs(30)).await
    };
    if run("id", &["kubelet"]).await.is_err() {
        return Ok(DEFAULT_POOL);
    }
    let Some(users) = if_present(run("getsubids", &["kubelet"]).await)? else { return Ok(DEFAULT_POOL) };
    let groups_match = users == run("getsubids", &["-g", "kubelet"]).await?;
    let numbers: Vec<Option<u32>> =
        String::from_utf8_lossy(&users).split_whitespace().map(|word| word.parse().ok()).collect();
    match numbers[..] {
        [_, _, Some(first @ 65536..), Some(count)] if groups_match => {
            Ok(first.into()..DEFAULT_POOL.end.min(u64::from(first) + u64::from(count)))
        }
        _ => Err(io::Error::other(
            "the user kubelet needs one range from 65536 up, the same in /etc/subuid and /etc/subgid",
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_are_kept_disjoint_and_reused() {
        let pods = tempfile::tempdir().unwrap();
        let first = |uid| allocate_range(pods.path(), uid, 65536..65536 * 3, 65536).map(|mapping| mapping.host_id);
        assert_eq!(["a", "b", "a"].map(|uid| first(uid).unwrap()), [65536, 131_072, 65536]);
        assert!(first("c").unwrap_err().to_string().contains("no range"));
        let mapping = r#"[{"hostId":65536,"containerId":0,"length":65536}]"#;
        assert_eq!(
            fs::read_to_string(pods.path().join("a/userns")).unwrap(),
            format!(r#"{{"uidMappings":{mapping},"gidMappings":{mapping}}}"#)
        );
        fs::remove_dir_all(pods.path().join("a")).unwrap();
        assert_eq!(first("c").unwrap(), 65536);
    }
}
