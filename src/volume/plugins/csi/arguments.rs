//! What a driver is told about a volume and its pod.

use std::collections::BTreeMap;

use jiff::Timestamp;
use keelet_model::{AccessMode, Csi, SecretRef};
use serde_json::{Value, json};

use super::client::wire::usage::{Access, Filesystem, Form, Sharing};
use super::client::wire::{Ability, Nothing, Usage};
use super::files::attachment_name;
use crate::client::tokens;
use crate::client::tokens::Token;
use crate::volume::plugins::Site;
use crate::volume::spec::Request;
use crate::volume::{Error, resolve};

type Map = BTreeMap<String, String>;

/// By pod UID and audience.
pub type Tokens = BTreeMap<(String, String), Token>;

pub fn usage(source: &Csi, request: &Request, abilities: &[Ability]) -> Usage {
    let sharing = match (request.access_modes.first(), abilities.contains(&Ability::CountsWriters)) {
        (Some(AccessMode::ReadOnlyMany), _) => Sharing::ManyReaders,
        (Some(AccessMode::ReadWriteMany), _) => Sharing::ManyWriters,
        (_, false) => Sharing::OneNode,
        (Some(AccessMode::ReadWriteOncePod), true) => Sharing::OneNodeOneWriter,
        (_, true) => Sharing::OneNodeManyWriters,
    };
    let group = request.pod.spec.security_context.fs_group.filter(|_| abilities.contains(&Ability::MountGroup));
    let filesystem = Filesystem {
        fs_type: source.fs_type.clone(),
        options: request.labelled_options(),
        group: group.map(|group| group.to_string()).unwrap_or_default(),
    };
    let form = if request.spec.is_block { Form::Block(Nothing {}) } else { Form::Filesystem(filesystem) };
    Usage { form: Some(form), access: Some(Access { sharing: sharing.into() }) }
}

/// What the attacher has left for the node.
pub async fn attachment(site: &Site, source: &Csi, request: &Request) -> Result<Map, Error> {
    if !request.spec.is_attachable {
        return Ok(Map::new());
    }
    let name = attachment_name(source, &site.plugins.config.node_name);
    let found =
        resolve::get::<Value>(&site.plugins.api, &format!("/apis/storage.k8s.io/v1/volumeattachments/{name}")).await;
    let mut found = found.map_err(|error| Error::Api(format!("read VolumeAttachment {name}"), error))?;
    if found["status"]["attached"] != true || !found["metadata"]["deletionTimestamp"].is_null() {
        return Err(Error::Invalid(format!("VolumeAttachment {name} is not attached, or is being deleted")));
    }
    Ok(serde_json::from_value(found["status"]["attachmentMetadata"].take()).unwrap_or_default())
}

pub async fn secrets(site: &Site, reference: &Option<SecretRef>, request: &Request) -> Result<Map, Error> {
    let secret = site.plugins.secret(reference.as_ref(), request).await?;
    let entries = secret.data.iter().map(|(key, value)| match String::from_utf8(value.clone()) {
        Ok(text) => Ok((key.clone(), text)),
        Err(_) => Err(Error::Invalid(format!("the key {key:?} of its Secret is not UTF-8, which CSI demands"))),
    });
    entries.collect()
}

/// The volume's attributes, with what the CSIDriver asks to know of the pod.
pub async fn attributes(site: &mut Site, source: &Csi, request: &Request) -> Result<Map, Error> {
    let pod = &request.pod;
    let driver = &request.csi_driver;
    let mut added = Vec::new();
    if driver.pod_info_on_mount {
        added.extend([
            ("pod.name", pod.meta.name.clone()),
            ("pod.namespace", pod.meta.namespace.clone()),
            ("pod.uid", pod.meta.uid.clone()),
            ("serviceAccount.name", pod.spec.service_account_name.clone()),
            ("ephemeral", request.spec.sole_pod.is_some().to_string()),
        ]);
    }
    site.tokens.retain(|_, token| token.renew_at > Timestamp::now());
    let mut by_audience = serde_json::Map::new();
    for wanted in &driver.token_requests {
        let key = (pod.meta.uid.clone(), wanted.audience.clone());
        let token = match site.tokens.get(&key) {
            Some(token) => token.clone(),
            None => tokens::request(&site.plugins.api, pod, &key.1, wanted.expiration_seconds)
                .await
                .map_err(Error::Token)?,
        };
        by_audience.insert(key.1.clone(), json!({"token": token.value, "expirationTimestamp": token.expires_at}));
        site.tokens.insert(key, token);
    }
    added.extend((!by_audience.is_empty()).then(|| ("serviceAccount.tokens", Value::Object(by_audience).to_string())));
    let added = added.into_iter().map(|(key, value)| (format!("csi.storage.k8s.io/{key}"), value));
    Ok(source.volume_attributes.clone().into_iter().chain(added).collect())
}
