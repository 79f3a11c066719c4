//! Builds the fields of CSI requests that describe a volume and its pod.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::api::storage::v1 as storage_v1;
use keelet_model::{AccessMode, CsiDriverSpec, CsiVolumeSource, SecretReference};
use serde_json::{Value, json};

use super::client::NodeCapability;
use super::error::CsiError;
use super::names::attachment_name;
use super::proto;
use super::proto::volume_capability::access_mode::Mode;
use super::proto::volume_capability::{AccessType, BlockVolume, MountVolume};
use crate::client::tokens::Token;
use crate::client::{resource_path, tokens};
use crate::volume::api_objects;
use crate::volume::error::Error;
use crate::volume::mount_request::MountRequest;
use crate::volume::plugins::context::VolumeContext;

type Map = BTreeMap<String, String>;

/// The service account tokens that a volume's driver has been given, keyed by pod UID and audience.
type Tokens = BTreeMap<(String, String), Token>;

/// Describes how the volume is going to be used.
pub fn volume_capability(
    source: &CsiVolumeSource,
    request: &MountRequest,
    capabilities: &[NodeCapability],
) -> proto::VolumeCapability {
    let mode = match (request.access_modes.first(), capabilities.contains(&NodeCapability::SingleNodeMultiWriter)) {
        (Some(AccessMode::ReadOnlyMany), _) => Mode::MultiNodeReaderOnly,
        (Some(AccessMode::ReadWriteMany), _) => Mode::MultiNodeMultiWriter,
        (_, false) => Mode::SingleNodeWriter,
        (Some(AccessMode::ReadWriteOncePod), true) => Mode::SingleNodeSingleWriter,
        (_, true) => Mode::SingleNodeMultiWriter,
    };
    let group =
        request.pod.spec.security_context.fs_group.filter(|_| capabilities.contains(&NodeCapability::VolumeMountGroup));
    let mount = MountVolume {
        fs_type: source.fs_type.clone(),
        mount_flags: request.mount_options_with_label(),
        volume_mount_group: group.map(|group| group.to_string()).unwrap_or_default(),
    };
    let access_type = if request.spec.is_block { AccessType::Block(BlockVolume {}) } else { AccessType::Mount(mount) };
    let access_mode = proto::volume_capability::AccessMode { mode: mode.into() };
    proto::VolumeCapability { access_type: Some(access_type), access_mode: Some(access_mode) }
}

/// Returns the metadata that the external attacher has left in the VolumeAttachment.
pub async fn publish_context(
    context: &VolumeContext,
    source: &CsiVolumeSource,
    request: &MountRequest,
) -> Result<Map, Error> {
    if !request.spec.is_attachable {
        return Ok(Map::new());
    }
    let name = attachment_name(source, &context.host.config.node_name);
    let found =
        api_objects::get::<Value>(&context.host.api, &resource_path::object::<storage_v1::VolumeAttachment>(&name))
            .await;
    let mut found = found.map_err(|error| Error::Api(format!("read VolumeAttachment {name}"), error))?;
    if found["status"]["attached"] != true || !found["metadata"]["deletionTimestamp"].is_null() {
        return Err(CsiError::NotAttached(name).into());
    }
    Ok(serde_json::from_value(found["status"]["attachmentMetadata"].take()).unwrap_or_default())
}

pub async fn secrets(
    context: &VolumeContext,
    reference: &Option<SecretReference>,
    request: &MountRequest,
) -> Result<Map, Error> {
    let secret = context.host.secret(reference.as_ref(), request).await?;
    let entries = secret.data.iter().map(|(key, value)| match String::from_utf8(value.clone()) {
        Ok(text) => Ok((key.clone(), text)),
        Err(_) => Err(CsiError::SecretNotUtf8(key.clone()).into()),
    });
    entries.collect()
}

/// Returns the volume's attributes, with the pod's details if the CSIDriver asks for them.
pub fn volume_context(source: &CsiVolumeSource, request: &MountRequest) -> Map {
    let pod = &request.pod;
    let mut added = Vec::new();
    if request.csi_driver.pod_info_on_mount {
        added.extend([
            ("pod.name", pod.meta.name.clone()),
            ("pod.namespace", pod.meta.namespace.clone()),
            ("pod.uid", pod.meta.uid.clone()),
            ("serviceAccount.name", pod.spec.service_account_name.clone()),
            ("ephemeral", request.spec.exclusive_pod_uid.is_some().to_string()),
        ]);
    }
    let added = added.into_iter().map(|(key, value)| (format!("csi.storage.k8s.io/{key}"), value));
    source.volume_attributes.clone().into_iter().chain(added).collect()
}

/// Returns the pod's tokens that the CSIDriver asks for, as a JSON object keyed by audience.
pub async fn tokens(context: &mut VolumeContext, request: &MountRequest) -> Result<Option<String>, Error> {
    let pod = &request.pod;
    let host = context.host.clone();
    let cached = context.plugin_state::<Tokens>();
    cached.retain(|_, token| token.renew_at > Timestamp::now());
    let mut by_audience = serde_json::Map::new();
    for wanted in &request.csi_driver.token_requests {
        let key = (pod.meta.uid.clone(), wanted.audience.clone());
        let token = match cached.get(&key) {
            Some(token) => token.clone(),
            None => tokens::request(&host.api, pod, &key.1, wanted.expiration_seconds).await.map_err(Error::Token)?,
        };
        by_audience.insert(key.1.clone(), json!({"token": token.value, "expirationTimestamp": token.expires_at}));
        cached.insert(key, token);
    }
    Ok((!by_audience.is_empty()).then(|| Value::Object(by_audience).to_string()))
}

/// Puts the tokens where the CSIDriver wants them. Drivers log the volume context, but not the secrets.
pub fn add_tokens(message: &mut proto::NodePublishVolumeRequest, driver: &CsiDriverSpec, tokens: Option<String>) {
    let field =
        if driver.service_account_token_in_secrets { &mut message.secrets } else { &mut message.volume_context };
    field.extend(tokens.map(|tokens| ("csi.storage.k8s.io/serviceAccount.tokens".into(), tokens)));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_go_either_to_the_secrets_or_to_the_volume_context() {
        for (spec, lengths) in [(json!({}), (0, 1)), (json!({"serviceAccountTokenInSecrets": true}), (1, 0))] {
            let mut message = proto::NodePublishVolumeRequest::default();
            add_tokens(&mut message, &serde_json::from_value(spec).unwrap(), Some("{}".into()));
            assert_eq!((message.secrets.len(), message.volume_context.len()), lengths);
        }
    }
}
