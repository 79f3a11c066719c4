//! Ceph images, through the kernel's client and the `rbd` program.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{Site, check_text, points};
use crate::cluster::model::{Rbd, Storage};
use crate::host::devices::attribute;
use crate::host::mounts::Mount;
use crate::host::tool::Tool;
use crate::host::{blocking, files, if_present};
use crate::volume::Error;
use crate::volume::spec::Request;

const DEVICES: &str = "/sys/bus/rbd/devices";
/// How long `rbd` and the kernel look for a monitor that answers.
const MONITOR_SECONDS: u32 = 20;
/// For a question, which also hangs if the monitors answer and the OSDs do not.
const QUERY_DEADLINE: Duration = Duration::from_secs(28);

/// An image that the kernel has mapped.
#[derive(Clone, Debug)]
struct Mapping {
    device: PathBuf,
    number: String,
    pool: String,
    image: String,
    /// Random, and so different for images of one name in two clusters.
    image_id: String,
    cluster: String,
    /// The kernel's address and nonce, as Ceph lists them for a watcher.
    client: String,
}

impl Mapping {
    /// Unlike the device's name, this does not come again after a reboot.
    fn identity(&self) -> String {
        format!("{} {}", self.device.display(), self.client)
    }
}

/// `rbd` would read a slash or an at sign as the start of another name.
pub fn check(source: &Rbd) -> Result<(), Error> {
    check_text("rbd.pool", &source.pool, "/@")?;
    check_text("rbd.image", &source.image, "/@")?;
    check_text("rbd.user", &source.user, ", ")?;
    check_text("rbd.monitors", &source.monitors.join(","), "")
}

/// From a directory `POOL-image-IMAGE`. The kernel settles where such a name divides.
pub fn recognise(dir: &Path, mount: Option<&Mount>) -> io::Result<Option<Storage>> {
    let name = dir.file_name().unwrap_or_default().to_string_lossy();
    let fits = |mapping: &Mapping| {
        format!("{}-image-{}", mapping.pool, mapping.image) == name
            && mount.is_none_or(|it| it.device == mapping.number)
    };
    let mapped = mappings()?.into_iter().find(fits).map(|mapping| (mapping.pool, mapping.image));
    let unmapped =
        name.split_once("-image-").filter(|_| mount.is_none()).map(|(pool, image)| (pool.into(), image.into()));
    Ok(mapped.or(unmapped).map(|(pool, image)| Storage::Rbd(Rbd { pool, image, ..Rbd::default() })))
}

/// Returns the device.
pub async fn map(site: &mut Site, source: &Rbd, request: &Request) -> Result<PathBuf, Error> {
    let (client, dir) = (Client::new(site, source, request).await?, site.node_dir());
    let watchers = client.watchers().await?;
    let existing = named(source).await?;
    if !points::exists(&dir).await? {
        site.note(|notes| notes.foreign_mappings = existing.iter().map(Mapping::identity).collect()).await?;
    }
    let mapping = match client.own_among(&existing, &watchers).await? {
        Some(mapping) => {
            client.ensure_alone(&watchers, Some(&mapping))?;
            points::make(&dir).await?;
            mapping
        }
        None if !own_mappings(site, source).await?.is_empty() => return Err(other_cluster()),
        None => {
            client.ensure_alone(&watchers, None)?;
            // The directory is the sign that a mapping of ours may exist.
            points::make(&dir).await?;
            site.note(|notes| notes.ceph_cluster = None).await?;
            client.map(site, &existing).await?
        }
    };
    site.note(|notes| notes.ceph_cluster = Some(mapping.cluster)).await?;
    Ok(mapping.device)
}

/// Lets a further pod have the mapping, if its own key opens that very image.
pub async fn admit(site: &Site, source: &Rbd, request: &Request) -> Result<(), Error> {
    let client = Client::new(site, source, request).await?;
    let mounted = points::mount_at(&site.node_dir()).await?;
    let mut staged = named(source).await?;
    staged.retain(|it| mounted.as_ref().map_or(it.device == site.device, |mount| mount.device == it.number));
    let watchers = client.watchers().await?;
    let mapping = client.own_among(&staged, &watchers).await?.ok_or_else(other_cluster)?;
    client.ensure_alone(&watchers, Some(&mapping))
}

pub async fn unmap(site: &mut Site, source: &Rbd) -> Result<(), Error> {
    let dir = site.node_dir();
    if !points::exists(&dir).await? {
        return Ok(());
    }
    if let Some(mount) = points::mount_at(&dir).await? {
        // Once it is unmounted, nothing else would tell this mapping from another cluster's.
        let cluster = named(source).await?.into_iter().find(|it| it.number == mount.device).map(|it| it.cluster);
        if site.record.notes.ceph_cluster != cluster {
            site.note(|notes| notes.ceph_cluster = cluster).await?;
        }
        points::unmount(&dir).await?;
    }
    for mapping in own_mappings(site, source).await? {
        if let Err(error) = site.lease.tool("rbd").args(["unmap", "--options=noudev"]).arg(&mapping.device).run().await
        {
            points::end_copies(&dir).await?;
            return Err(error.into());
        }
    }
    Ok(points::remove_empty(&dir).await?)
}

fn other_cluster() -> Error {
    Error::Invalid(
        "an image of this name from another Ceph cluster is mapped on this node, until its pods have gone".into(),
    )
}

async fn own_mappings(site: &Site, source: &Rbd) -> io::Result<Vec<Mapping>> {
    let (notes, mut mappings) = (&site.record.notes, named(source).await?);
    mappings.retain(|mapping| {
        !notes.foreign_mappings.contains(&mapping.identity())
            && notes.ceph_cluster.as_ref().is_none_or(|cluster| *cluster == mapping.cluster)
    });
    Ok(mappings)
}

async fn named(source: &Rbd) -> io::Result<Vec<Mapping>> {
    let all = blocking(mappings).await?;
    Ok(all.into_iter().filter(|mapping| (&mapping.pool, &mapping.image) == (&source.pool, &source.image)).collect())
}

/// Without snapshots and images in namespaces, which no volume can name.
fn mappings() -> io::Result<Vec<Mapping>> {
    let mut found = Vec::new();
    for id in files::names_in(DEVICES.as_ref())? {
        let dir = Path::new(DEVICES).join(&id);
        let value = |name| attribute(&dir, name);
        let read = || -> io::Result<_> {
            let is_plain =
                value("current_snap")? == "-" && if_present(value("pool_ns"))?.unwrap_or_default().is_empty();
            Ok(is_plain.then_some(Mapping {
                device: format!("/dev/rbd{id}").into(),
                number: format!("{}:{}", value("major")?, value("minor")?),
                pool: value("pool")?,
                image: value("name")?,
                image_id: value("image_id")?,
                cluster: value("cluster_fsid")?,
                client: value("client_addr")?,
            }))
        };
        match read() {
            // Another volume's, which has just been unmapped.
            Err(_) if !dir.exists() => {}
            mapping => found.extend(mapping?),
        }
    }
    Ok(found)
}

/// `rbd` with one pod's credentials.
struct Client<'a> {
    source: &'a Rbd,
    key: Option<String>,
    read_only: bool,
}

impl<'a> Client<'a> {
    async fn new(site: &Site, source: &'a Rbd, request: &Request) -> Result<Self, Error> {
        let secret = site.plugins.secret(source.secret_ref.as_ref(), request).await?;
        let entry = secret.data.get("key").or(secret.data.values().next());
        let key = source.secret_ref.as_ref().map(|reference| {
            let problem =
                || format!("secret {:?} must hold what `ceph auth get-key` prints as its key", reference.name);
            entry.and_then(|entry| key_in(entry)).ok_or_else(|| Error::Invalid(problem()))
        });
        Ok(Self { source, key: key.transpose()?, read_only: request.read_only })
    }

    fn complete(&self, tool: Tool, action: &str) -> Tool {
        let Rbd { pool, image, user, monitors, keyring, .. } = self.source;
        let tool = tool.arg(action).args([
            format!("--pool={pool}"),
            format!("--image={image}"),
            format!("--id={user}"),
            format!("--mon_host={}", monitors.join(",")),
            format!("--client_mount_timeout={MONITOR_SECONDS}"),
            "--log_to_stderr=false".into(),
            "--err_to_stderr=false".into(),
        ]);
        match &self.key {
            Some(key) => tool.arg("--keyfile=/proc/self/fd/0").input(key.as_bytes()).hiding([key.clone()]),
            None => tool.arg(format!("--keyring={keyring}")),
        }
    }

    async fn ask<T: DeserializeOwned>(&self, action: &str) -> Result<T, Error> {
        let Rbd { pool, image, user, monitors, .. } = self.source;
        let outcome =
            self.complete(Tool::new("rbd"), action).arg("--format=json").killed_after(QUERY_DEADLINE).outcome().await;
        let remedy = match outcome.as_ref().map(|outcome| outcome.code) {
            Ok(Some(1 | 13)) => format!("; check the key of client.{user}"),
            // After one monitor's refusal, `rbd` goes on waiting for a dead one.
            Ok(Some(110)) => {
                format!(
                    "; no monitor answers at {}, or if one does, check the key of client.{user}",
                    monitors.join(",")
                )
            }
            _ => String::new(),
        };
        let answer = outcome.and_then(|outcome| Ok(serde_json::from_str(&outcome.expect(&[0])?)?));
        answer.map_err(|error| Error::Invalid(format!("cannot open {pool}/{image}: {error}{remedy}")))
    }

    async fn watchers(&self) -> Result<Vec<String>, Error> {
        #[derive(Deserialize)]
        struct Status {
            watchers: Vec<Watcher>,
        }
        #[derive(Deserialize)]
        struct Watcher {
            address: String,
        }
        Ok(self.ask::<Status>("status").await?.watchers.into_iter().map(|watcher| watcher.address).collect())
    }

    /// The mapping of the image that these credentials open. A read-only one does not watch.
    async fn own_among(&self, mappings: &[Mapping], watchers: &[String]) -> Result<Option<Mapping>, Error> {
        #[derive(Deserialize)]
        struct Info {
            id: Option<String>,
        }
        let watching = mappings.iter().find(|mapping| watchers.contains(&mapping.client));
        if watching.is_some() || mappings.is_empty() {
            return Ok(watching.cloned());
        }
        let id = self.ask::<Info>("info").await?.id.filter(|id| !id.is_empty());
        Ok(mappings.iter().find(|mapping| Some(&mapping.image_id) == id.as_ref()).cloned())
    }

    fn ensure_alone(&self, watchers: &[String], own: Option<&Mapping>) -> Result<(), Error> {
        let Rbd { pool, image, .. } = self.source;
        match watchers.iter().find(|watcher| own.is_none_or(|own| own.client != **watcher)) {
            Some(other) if !self.read_only => Err(Error::Invalid(format!(
                "{pool}/{image} is still being used by {other}, so it is not mounted writable"
            ))),
            _ => Ok(()),
        }
    }

    async fn map(&self, site: &Site, before: &[Mapping]) -> Result<Mapping, Error> {
        // Without waiting for udev: the kernel makes the device's node itself.
        let options = format!("--options=noudev,mount_timeout={MONITOR_SECONDS}");
        let tool =
            self.complete(site.lease.tool("rbd"), "map").arg(options).args(self.read_only.then_some("--read-only"));
        tool.run().await?;
        let is_new = |mapping: &Mapping| before.iter().all(|old| old.identity() != mapping.identity());
        let mapping = named(self.source).await?.into_iter().find(is_new);
        let mapping =
            mapping.ok_or_else(|| Error::Invalid(format!("rbd map succeeded, but {DEVICES} lacks the image")))?;
        // Two nodes may have passed the first check at once.
        if !self.read_only {
            self.ensure_alone(&self.watchers().await?, Some(&mapping))?;
        }
        Ok(mapping)
    }
}

/// From the bare key, with or without a line's end, or from a keyring with one entry.
fn key_in(entry: &[u8]) -> Option<String> {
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
            assert_eq!(key_in(saved.as_bytes()).as_deref(), Some("AQB+/w=="), "{saved:?}");
        }
        for rubbish in ["", "two words", "[a]\nkey = AQ==\n[b]\nkey = AR==\n"] {
            assert_eq!(key_in(rubbish.as_bytes()), None, "{rubbish:?}");
        }
    }
}
