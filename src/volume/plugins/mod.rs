//! One module for each kind of storage, and the [`Site`] that hands a step to the right one.
//!
//! Every step looks at the node first, so it can be repeated, and undone, after being cut short at any point.

pub mod csi;
mod disk;
mod flex;
pub mod iscsi;
mod local;
mod nfs;
mod points;
mod raw;
pub mod rbd;
mod site;

use std::sync::Arc;

use keelet_config::Config;
use keelet_model::{SecretRef, Storage};

pub use self::site::Site;
use super::Error;
use super::spec::Request;
use crate::client::ApiClient;
use crate::client::objects::{Content, Kind, ObjectCache};

/// What all volumes share.
pub struct Plugins {
    pub config: Arc<Config>,
    pub api: ApiClient,
    pub selinux: bool,
    pub flex: flex::Drivers,
    pub csi: Arc<csi::Registry>,
    objects: ObjectCache,
    iscsi: iscsi::Turns,
}

impl Plugins {
    pub fn start(
        config: Arc<Config>,
        api: ApiClient,
        objects: ObjectCache,
        selinux: bool,
        device_plugins: super::DevicePlugins,
    ) -> Self {
        let flex = flex::Drivers::new(config.kubelet.volume_plugin_dir.clone());
        let csi = csi::Registry::start(config.clone(), api.clone(), device_plugins);
        Self { config, api, selinux, flex, csi, objects, iscsi: iscsi::Turns::default() }
    }

    /// Empty if there is no reference.
    async fn secret(&self, reference: Option<&SecretRef>, request: &Request) -> Result<Arc<Content>, Error> {
        let Some(SecretRef { name, namespace }) = reference else { return Ok(Arc::default()) };
        let namespace = if namespace.is_empty() { &request.pod.meta.namespace } else { namespace };
        Ok(self.objects.reader(namespace).get(Kind::Secret, name, false).await?.unwrap_or_default())
    }
}

/// Refuses text that would not stay one argument or one name in a path, before anything is done with it.
pub fn check(request: &Request) -> Result<(), Error> {
    let takes_options = match &request.spec.storage {
        Storage::Rbd(rbd) => rbd::check(rbd).map(|()| true),
        Storage::Iscsi(iscsi) => iscsi::check(iscsi).map(|()| true),
        Storage::Flex(flex) => flex::check(flex).map(|()| false),
        Storage::Csi(csi) => csi::check(csi).map(|()| true),
        Storage::Local(_) => Ok(true),
        Storage::Nfs(nfs) => nfs::check(nfs).map(|()| true),
    }?;
    let spec = &request.spec;
    let plugin = request.spec.plugin();
    if spec.is_block && matches!(spec.storage, Storage::Flex(_) | Storage::Nfs(_)) {
        return Err(Error::Invalid(format!("{plugin} has no volumeMode Block")));
    }
    if !takes_options && !request.mount_options.is_empty() {
        return Err(Error::Invalid(format!("{plugin} takes no mountOptions; use the volume's options")));
    }
    match spec.node_dir("".as_ref()).iter().find(|name| name.len() > 255) {
        Some(name) => {
            Err(Error::Invalid(format!("{:.60}… is too long for a directory's name", name.to_string_lossy())))
        }
        None => Ok(()),
    }
}

fn check_text(field: &str, text: &str, forbidden: &str) -> Result<(), Error> {
    match text.chars().find(|c| c.is_control() || forbidden.contains(*c)) {
        Some(character) => Err(Error::Invalid(format!("{field} {text:?} must not contain {character:?}"))),
        None if text.is_empty() => Err(Error::Invalid(format!("{field} must not be empty"))),
        None => Ok(()),
    }
}

/// A host or an address, with or without a port.
fn check_address(field: &str, text: &str) -> Result<(), Error> {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || ".:[]%_-".contains(c));
    match is_plain && !text.is_empty() && !text.starts_with(['-', '.']) {
        true => Ok(()),
        false => Err(Error::Invalid(format!("{field} {text:?} is not a host or an address"))),
    }
}
