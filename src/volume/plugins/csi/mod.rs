//! CSI volumes. A call whose outcome is uncertain keeps its files, so that it is repeated or undone later.

mod arguments;
mod client;
mod files;
mod node_info;
mod registry;

use std::path::{Path, PathBuf};

use keelet_model::names::is_dns_subdomain;
use keelet_model::{AccessMode, Csi};

pub use self::arguments::Tokens;
pub use self::client::Failure;
use self::client::wire::{Ability, Nothing};
use self::client::{Client, wire};
pub use self::files::{Lifecycle, NAME as DATA_FILE, recognise, recognise_staged, write as write_data};
pub use self::registry::Registry;
use super::site::{Site, Traits};
use super::{points, raw};
use crate::volume::Error;
use crate::volume::expansion::Growth;
use crate::volume::spec::{Request, Seat, digest};
use crate::volume::stats::{Counts, Measure, Meter};

/// The handle that a driver is given for an inline volume.
pub fn inline_handle(pod_uid: &str, volume: &str) -> String {
    format!("csi-{}", digest(&format!("{pod_uid}{volume}")))
}

pub fn check(source: &Csi) -> Result<(), Error> {
    check_name(&source.driver)
}

fn check_name(driver: &str) -> Result<(), Error> {
    match is_dns_subdomain(&driver.to_lowercase()) {
        true => Ok(()),
        false => Err(Error::Invalid(format!("{driver:?} is not a valid name for a CSI driver"))),
    }
}

/// Where a driver is to put a volume, and the directory for its `vol_data.json`.
struct Place {
    path: PathBuf,
    data_dir: PathBuf,
}

impl Place {
    fn of_node(site: &Site) -> Self {
        let dir = site.node_dir();
        let spec = &site.record.spec;
        match spec.is_block {
            true => Self { path: block_dir(site, "staging"), data_dir: dir.with_file_name("data") },
            false => Self { data_dir: dir.with_file_name(""), path: dir },
        }
    }

    fn of_pod(site: &Site, seat: &Seat) -> Self {
        let path = site.seat_path(seat);
        match site.record.spec.is_block {
            true => Self { path: block_dir(site, "publish").join(&seat.pod), ..Self::of_node(site) },
            false => Self { data_dir: path.with_file_name(""), path },
        }
    }

    fn text(&self) -> String {
        self.path.display().to_string()
    }
}

fn block_dir(site: &Site, purpose: &str) -> PathBuf {
    site.root().join("plugins/kubernetes.io/csi/volumeDevices").join(purpose).join(&site.record.spec.name)
}

async fn connect(site: &Site, source: &Csi) -> Result<(Client, Vec<Ability>), Error> {
    let client = site.plugins.csi.client(&source.driver).await?;
    let abilities = client.abilities().await?;
    Ok((client, abilities))
}

fn staging_path(site: &Site, abilities: &[Ability]) -> String {
    let is_staged = abilities.contains(&Ability::Stage) && site.record.spec.sole_pod.is_none();
    if is_staged { Place::of_node(site).text() } else { String::new() }
}

pub async fn stage(site: &Site, source: &Csi, request: &Request) -> Result<(), Error> {
    let (client, abilities) = connect(site, source).await?;
    let place = Place::of_node(site);
    if !abilities.contains(&Ability::Stage) {
        return Ok(());
    }
    let question = wire::Stage {
        handle: source.volume_handle.clone(),
        attachment: arguments::attachment(site, source, request).await?,
        staging_path: place.text(),
        usage: Some(arguments::usage(source, request, &abilities)),
        secrets: arguments::secrets(site, &source.node_stage_secret_ref, request).await?,
        attributes: source.volume_attributes.clone(),
    };
    let is_first_try = !points::exists(&place.path).await?;
    files::write(&place.data_dir, &request.spec, source, &site.plugins.config.node_name).await?;
    if is_first_try {
        points::make(&place.path).await?;
    }
    let outcome = client.call::<Nothing>("/csi.v1.Node/NodeStageVolume", question).await;
    if is_first_try && outcome.as_ref().is_err_and(|failure| !failure.is_uncertain()) {
        drop(files::remove(&place.data_dir, &place.path).await);
    }
    Ok(outcome.map(drop)?)
}

pub async fn unstage(site: &Site, source: &Csi) -> Result<(), Error> {
    let place = Place::of_node(site);
    // A driver may remove the staging directory and then fail, so only keelet's own file shows that it is done.
    if points::exists(&place.path).await? || files::exists(&place.data_dir).await? {
        points::ensure_sole_mount(site.root(), &place.path).await?;
        let (client, abilities) = connect(site, source).await?;
        if abilities.contains(&Ability::Stage) {
            let question = wire::Undo { handle: source.volume_handle.clone(), path: place.text() };
            client.call::<Nothing>("/csi.v1.Node/NodeUnstageVolume", question).await?;
        }
    }
    files::remove(&place.data_dir, &place.path).await?;
    if site.record.spec.is_block {
        for dir in [block_dir(site, "publish"), site.node_dir(), site.node_dir().with_file_name("")] {
            points::remove_empty(&dir).await?;
        }
    }
    Ok(())
}

pub(super) async fn publish(site: &mut Site, source: &Csi, request: &Request) -> Result<Traits, Error> {
    let (place, abilities) = call_publish(site, source, request).await?;
    let is_on_one_node = request.access_modes.is_empty()
        || request
            .access_modes
            .iter()
            .any(|mode| matches!(mode, AccessMode::ReadWriteOnce | AccessMode::ReadWriteOncePod));
    let takes_group = match request.csi_driver.fs_group_policy.as_str() {
        _ if abilities.contains(&Ability::MountGroup) => false,
        "None" => false,
        "File" => true,
        _ => is_on_one_node && !source.fs_type.is_empty(),
    };
    let mount = points::mount_at(&place.path).await?;
    let takes_label = mount.is_none_or(|mount| mount.fs_options.split(',').any(|option| option == "seclabel"));
    Ok(Traits { takes_group, takes_label, meter: meter(source, place, &abilities) })
}

pub async fn publish_block(site: &mut Site, source: &Csi, request: &Request) -> Result<Meter, Error> {
    let (place, abilities) = call_publish(site, source, request).await?;
    raw::map(site, &place.path, request).await?;
    Ok(meter(source, place, &abilities))
}

async fn call_publish(site: &mut Site, source: &Csi, request: &Request) -> Result<(Place, Vec<Ability>), Error> {
    let (client, abilities) = connect(site, source).await?;
    let place = Place::of_pod(site, &request.seat());
    let question = wire::Publish {
        handle: source.volume_handle.clone(),
        attachment: arguments::attachment(site, source, request).await?,
        staging_path: staging_path(site, &abilities),
        path: place.text(),
        usage: Some(arguments::usage(source, request, &abilities)),
        read_only: request.is_asked_read_only,
        secrets: arguments::secrets(site, &source.node_publish_secret_ref, request).await?,
        attributes: arguments::attributes(site, source, request).await?,
    };
    let is_first_try = !request.spec.is_block && !points::exists(&place.data_dir).await?;
    files::write(&place.data_dir, &request.spec, source, &site.plugins.config.node_name).await?;
    points::make(&place.path.with_file_name("")).await?;
    let outcome = client.call::<Nothing>("/csi.v1.Node/NodePublishVolume", question).await;
    if is_first_try && outcome.as_ref().is_err_and(|failure| !failure.is_uncertain()) {
        drop(files::remove(&place.data_dir, &place.path).await);
    }
    match outcome {
        // The pod has it, with arguments that have changed since.
        Err(failure) if failure.is_already_done() && points::mount_at(&place.path).await?.is_some() => {}
        outcome => drop(outcome?),
    }
    Ok((place, abilities))
}

pub async fn unpublish(site: &Site, source: &Csi, seat: &Seat) -> Result<(), Error> {
    let place = Place::of_pod(site, seat);
    if !points::exists(&place.path.with_file_name("")).await? {
        return Ok(());
    }
    let question = wire::Undo { handle: source.volume_handle.clone(), path: place.text() };
    let client = site.plugins.csi.client(&source.driver).await?;
    client.call::<Nothing>("/csi.v1.Node/NodeUnpublishVolume", question).await?;
    match site.record.spec.is_block {
        true => Ok(points::at(&place.path, keelet_host::files::remove_file).await?),
        false => Ok(files::remove(&place.data_dir, &place.path).await?),
    }
}

/// A driver that does not expand on the node has nothing left to do.
pub async fn expand(site: &Site, source: &Csi, request: &Request, growth: &Growth) -> Result<(), Error> {
    let (client, abilities) = connect(site, source).await?;
    if abilities.contains(&Ability::Expand) {
        let question = wire::Expand {
            handle: source.volume_handle.clone(),
            path: Place::of_pod(site, &request.seat()).text(),
            size: Some(wire::expand::Size { at_least: growth.to.value() }),
            staging_path: staging_path(site, &abilities),
            usage: Some(arguments::usage(source, request, &abilities)),
            secrets: arguments::secrets(site, &source.node_expand_secret_ref, request).await?,
        };
        client.call::<Nothing>("/csi.v1.Node/NodeExpandVolume", question).await?;
    }
    Ok(())
}

fn meter(source: &Csi, place: Place, abilities: &[Ability]) -> Meter {
    match abilities.contains(&Ability::Stats) {
        true => Meter::Driver { driver: source.driver.clone(), handle: source.volume_handle.clone(), path: place.path },
        false => Meter::None,
    }
}

impl Registry {
    pub async fn measure(&self, driver: &str, handle: &str, path: &Path) -> Option<Measure> {
        let question = wire::StatsQuery { handle: handle.into(), path: path.display().to_string() };
        let stats: wire::Stats = self.find(driver)?.call("/csi.v1.Node/NodeGetVolumeStats", question).await.ok()?;
        let counts = |unit| {
            let figures = stats.figures.iter().find(|figures| figures.unit() == unit)?;
            Some(Counts { capacity: figures.total, used: figures.used, available: figures.available })
        };
        Some(Measure::Reported { bytes: counts(wire::stats::Unit::Bytes), inodes: counts(wire::stats::Unit::Inodes) })
    }
}
