//! FlexVolume: each step is a call to a driver, with a fall-back for drivers that do not support it.

mod driver;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use keelet_host::block::devices;
use keelet_host::process::tool::{Lease, Tool};
use keelet_model::Flex;

pub use self::driver::Drivers;
use self::driver::{Driver, QUERY_DEADLINE, Reply};
use super::site::{Site, Traits};
use super::{check_text, disk, points};
use crate::volume::expansion::Growth;
use crate::volume::spec::{CSI, ISCSI, LOCAL, NFS, RBD, Request, escaped};
use crate::volume::stats::Meter;
use crate::volume::{Error, layout};

const ATTACH_DEADLINE: Duration = Duration::from_secs(600);

pub fn check(Flex { driver, .. }: &Flex) -> Result<(), Error> {
    check_text("flexVolume.driver", driver, "~")?;
    let is_built_in =
        [RBD, ISCSI, CSI, LOCAL, NFS].contains(&driver.as_str()) || layout::is_ephemeral(&escaped(driver));
    let is_name = |part: &str| !part.is_empty() && !part.starts_with('.');
    match driver.split('/').count() <= 2 && driver.split('/').all(is_name) && !is_built_in {
        true => Ok(()),
        false => Err(Error::Invalid(format!("flexVolume.driver {driver:?} is not a VENDOR/DRIVER of its own"))),
    }
}

pub async fn attach(site: &mut Site, source: &Flex, request: &Request) -> Result<(), Error> {
    let calls = Calls::new(site, source).await?;
    let node = site.plugins.config.node_name.clone();
    let arguments = [&*options(source, request, []), &node];
    if let Some(device) = &site.record.notes.attached_device
        && calls.ask("isattached", &arguments, QUERY_DEADLINE).await?.is_some_and(|reply| reply.is_true("attached"))
    {
        site.device = device.into();
        return Ok(());
    }
    let device = calls.act("attach", &arguments).await?.map(|reply| reply.text("device")).unwrap_or_default();
    site.device = device.clone().into();
    Ok(site.note(|notes| notes.attached_device = Some(device)).await?)
}

pub async fn detach(site: &mut Site, source: &Flex) -> Result<(), Error> {
    let calls = Calls::new(site, source).await?;
    calls.act("detach", &[&site.record.spec.name, &site.plugins.config.node_name]).await?;
    site.record.notes.attached_device = None;
    Ok(())
}

pub async fn stage(site: &mut Site, source: &Flex, request: &Request) -> Result<(), Error> {
    let calls = Calls::new(site, source).await?;
    let options = options(source, request, []);
    let dir = site.node_dir();
    // As upstream, this heeds only a failure: the controller has to arrive at the same name.
    calls.ask("getvolumename", &[&options], QUERY_DEADLINE).await?;
    if let Some(reply) = calls.ask("waitforattach", &[&text(&site.device), &options], ATTACH_DEADLINE).await? {
        site.device = reply.text("device").into();
    }
    if points::mount_at(&dir).await?.is_some() {
        return Ok(());
    }
    points::make(&dir).await?;
    match calls.act("mountdevice", &[&text(&dir), &text(&site.device), &options]).await? {
        None if site.device.is_absolute() => disk::mount(site, &source.fs_type, request).await,
        _ => Ok(()),
    }
}

pub async fn unstage(site: &Site, source: &Flex) -> Result<(), Error> {
    let dir = site.node_dir();
    if points::mount_at(&dir).await?.is_some() {
        points::ensure_sole_mount(site.root(), &dir).await?;
        undo(site, source, "unmountdevice", &dir).await?;
    }
    points::remove_empty(&dir).await?;
    // A mount in another namespace is in no table of the host's, but keeps the device busy.
    Ok(points::at(&site.device, devices::ensure_idle).await?)
}

pub(super) async fn publish(site: &Site, source: &Flex, request: &Request) -> Result<Traits, Error> {
    let calls = Calls::new(site, source).await?;
    let dir = site.seat_path(&request.seat());
    let abilities = calls.driver.abilities;
    if points::mount_at(&dir).await?.is_none() {
        let is_new = !points::exists(&dir).await?;
        if let Err(error) = mount(site, calls, source, request).await {
            // Then the driver is not asked to unmount what it never mounted.
            if is_new {
                drop(points::remove_empty(&dir).await);
            }
            return Err(error);
        }
    }
    let meter = if abilities.metrics { Meter::Filesystem } else { Meter::None };
    Ok(Traits { takes_group: abilities.fs_group, takes_label: abilities.relabel, meter })
}

async fn mount(site: &Site, mut calls: Calls, source: &Flex, request: &Request) -> Result<(), Error> {
    let secret = site.plugins.secret(source.secret_ref.as_ref(), request).await?;
    let pod = &request.pod;
    if let Some(reference) = source.secret_ref.as_ref().filter(|_| secret.secret_type != source.driver) {
        return Err(Error::Invalid(format!("secret {:?} must have the type {}", reference.name, source.driver)));
    }
    let encoded = secret.data.iter().map(|(key, value)| (format!("secret/{key}"), BASE64_STANDARD.encode(value)));
    let plain = secret.data.values().map(|value| String::from_utf8_lossy(value).trim().to_owned());
    calls.secrets = encoded.clone().map(|(_, value)| value).chain(plain).collect();
    let of_pod = [
        ("pod.name", Some(pod.meta.name.clone())),
        ("pod.namespace", Some(pod.meta.namespace.clone())),
        ("pod.uid", Some(pod.meta.uid.clone())),
        ("serviceAccount.name", Some(pod.spec.service_account_name.clone())),
        ("mounterArgs.FsGroup", pod.spec.security_context.fs_group.map(|group| group.to_string())),
    ];
    let of_pod = of_pod.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?)));
    let options = options(source, request, of_pod.chain(encoded));
    let dir = site.seat_path(&request.seat());
    points::make(&dir).await?;
    match calls.act("mount", &[&text(&dir), &options]).await? {
        Some(_) => Ok(()),
        None => disk::bind(site, request).await.map(drop),
    }
}

pub async fn unpublish(site: &Site, source: &Flex, dir: &Path) -> Result<(), Error> {
    if points::exists(dir).await? { undo(site, source, "unmount", dir).await } else { Ok(()) }
}

pub async fn expand(site: &Site, source: &Flex, request: &Request, growth: &Growth) -> Result<(), Error> {
    let dir = site.seat_path(&request.seat());
    let options = options(source, request, []);
    let [to, from] = [&growth.to, &growth.from].map(|size| size.value().to_string());
    match Calls::new(site, source)
        .await?
        .act("expandfs", &[&options, &text(&site.device), &text(&dir), &to, &from])
        .await?
    {
        Some(_) => Ok(()),
        None => disk::grow(site, &site.node_dir()).await,
    }
}

async fn undo(site: &Site, source: &Flex, action: &'static str, dir: &Path) -> Result<(), Error> {
    if Calls::new(site, source).await?.act(action, &[&text(dir)]).await?.is_none() {
        points::unmount(dir).await?;
    }
    Ok(points::remove_empty(dir).await?)
}

/// The keys of `extra` get upstream's prefix. The volume's own options beat all others.
fn options(source: &Flex, request: &Request, extra: impl IntoIterator<Item = (String, String)>) -> String {
    let common = [
        ("fsType", source.fs_type.as_str()),
        ("readwrite", if request.read_only { "ro" } else { "rw" }),
        ("pvOrVolumeName", &request.spec.name),
    ];
    let standard = common.into_iter().map(|(key, value)| (key.into(), value.into())).chain(extra);
    let all: BTreeMap<_, _> =
        standard.map(|(key, value)| (format!("kubernetes.io/{key}"), value)).chain(source.options.clone()).collect();
    serde_json::json!(all).to_string()
}

fn text(path: &Path) -> String {
    path.display().to_string()
}

/// A driver, at work on one volume.
struct Calls {
    driver: Arc<Driver>,
    lease: Lease,
    secrets: Vec<String>,
}

impl Calls {
    async fn new(site: &Site, source: &Flex) -> Result<Self, Error> {
        Ok(Self {
            driver: site.plugins.flex.load(&source.driver).await?,
            lease: site.lease.clone(),
            secrets: Vec::new(),
        })
    }

    fn tool(&self) -> Tool {
        self.lease.tool(&self.driver.path).hiding(self.secrets.clone())
    }

    /// It is never killed, since it may be in the middle of a mkfs.
    async fn act(&self, action: &'static str, arguments: &[&str]) -> Result<Option<Reply>, Error> {
        self.driver.call(self.tool(), action, arguments).await
    }

    async fn ask(&self, action: &'static str, arguments: &[&str], deadline: Duration) -> Result<Option<Reply>, Error> {
        self.driver.call(self.tool().killed_after(deadline), action, arguments).await
    }
}
