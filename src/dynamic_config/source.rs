//! Watches what the cluster asks for: the Node's label, and the ConfigMap that it names.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::StatusCode;
use k8s_openapi::api::core::v1 as core_v1;
use keelet_config::{API_VERSION, KIND, Release, installed_file};
use keelet_model::{Node, document};
use serde::Deserialize;
use tokio::sync::watch;
use tokio::time::Instant;

use super::checkpoint::{Checkpoint, ConfigMapReference, NAMESPACE};
use super::status::ConfigError;
use crate::client::reflector::Reflector;
use crate::client::{self, ApiClient, resource_path};
use crate::flow_control::BackOff;
use crate::supervisor;
use crate::watch_channel::send_if_different;

const LABEL: &str = "keelet.io/config";
/// A refusal is reported only after this time, because an API server that has just started refuses everyone briefly.
const REFUSAL_GRACE_PERIOD: Duration = Duration::from_secs(3);

/// The configuration that the cluster assigns to this node.
#[derive(Clone, Debug, PartialEq)]
pub enum DesiredConfig {
    /// The Node has no label, so the local configuration applies.
    Local,
    Found(Checkpoint),
    /// The ConfigMap is missing, unreadable or malformed.
    Unusable(ConfigMapReference, ConfigError),
}

impl DesiredConfig {
    /// Returns the ConfigMap that the label names, if there is a label.
    pub fn reference(&self) -> Option<&ConfigMapReference> {
        match self {
            Self::Local => None,
            Self::Found(Checkpoint { source, .. }) | Self::Unusable(source, _) => Some(source),
        }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ConfigMap {
    metadata: ConfigMapReference,
    #[serde(default)]
    data: BTreeMap<String, String>,
    #[serde(default)]
    binary_data: BTreeMap<String, String>,
}

/// Starts to watch. The value is `None` until the cluster has been read, and stays as it is while the Node or the API
/// server is away.
pub fn start(api: ApiClient, mut node: watch::Receiver<Option<Node>>) -> watch::Receiver<Option<DesiredConfig>> {
    let (sender, receiver) = watch::channel(None);
    supervisor::spawn("config source", async move {
        let publish = |desired: DesiredConfig| {
            send_if_different(&sender, Some(desired));
        };
        // The outer `None` means that no Node has been seen yet, and the inner one that it has no label.
        let mut watched_label: Option<Option<String>> = None;
        loop {
            let label_of = |node: &Option<Node>| Some(node.as_ref()?.meta.labels.get(LABEL).cloned());
            let watch_label = async {
                match &watched_label {
                    Some(Some(name)) => match watch_config_map(&api, name, publish).await {},
                    Some(None) => publish(DesiredConfig::Local),
                    None => {}
                }
                std::future::pending().await
            };
            let relabelled = async {
                let found = node.wait_for(|node| node.is_some() && label_of(node) != watched_label).await;
                found.ok().and_then(|node| label_of(&node))
            };
            watched_label = tokio::select! {
                () = watch_label => return,
                label = relabelled => if label.is_some() { label } else { return },
            };
        }
    });
    receiver
}

async fn watch_config_map(api: &ApiClient, name: &str, publish: impl Fn(DesiredConfig)) -> Infallible {
    let collection = resource_path::namespaced_collection::<core_v1::ConfigMap>(NAMESPACE);
    let selector = format!("metadata.name={name}");
    let mut back_off = BackOff::for_api();
    let mut refused_since = None;
    let mut watch = Reflector::<ConfigMap>::new(api.clone(), &collection, &selector);
    loop {
        let found = match watch.try_next().await {
            Ok(change) => change.into_only_object(),
            Err(error) if error.is_transient() => {
                refused_since = None;
                continue;
            }
            Err(error) => {
                let since = *refused_since.get_or_insert_with(Instant::now);
                if since.elapsed() > REFUSAL_GRACE_PERIOD {
                    publish(unreadable(name, &error));
                }
                // Only a new list tells that the refusal has ended.
                watch = Reflector::new(api.clone(), &collection, &selector);
                back_off.wait().await;
                continue;
            }
        };
        refused_since = None;
        let desired = found.map_or_else(|| not_found(name), ConfigMap::into_desired);
        publish(refuse_newer_release(api, desired).await);
    }
}

/// Returns what the node would make of a ConfigMap if it were assigned now.
pub async fn read_once(api: &ApiClient, name: &str) -> DesiredConfig {
    match api.get::<ConfigMap>(&resource_path::namespaced_object::<core_v1::ConfigMap>(NAMESPACE, name)).await {
        Ok(found) => refuse_newer_release(api, found.into_desired()).await,
        Err(error) if error.is(StatusCode::NOT_FOUND) => not_found(name),
        Err(error) => unreadable(name, &error),
    }
}

fn not_found(name: &str) -> DesiredConfig {
    unusable(name, "NotFound", "does not exist")
}

fn unreadable(name: &str, error: &client::Error) -> DesiredConfig {
    let manifest = installed_file("dynamic-config-rbac.yaml");
    unusable(name, "Unreadable", &format!("cannot be read; apply keelet's RBAC manifest, {manifest}: {error}"))
}

fn unusable(name: &str, reason: &'static str, cause: &str) -> DesiredConfig {
    let reference = ConfigMapReference { name: name.into(), ..ConfigMapReference::default() };
    let error = ConfigError::new(reason, format!("{reference} {cause}"));
    DesiredConfig::Unusable(reference, error)
}

/// A node must not be newer than its API server. If that cannot be asked now, the next start holds the release back.
async fn refuse_newer_release(api: &ApiClient, desired: DesiredConfig) -> DesiredConfig {
    if let DesiredConfig::Found(Checkpoint { source, emulated_version: Some(wanted), .. }) = &desired
        && let Ok(wanted) = wanted.parse::<Release>()
        && let Ok(Some(server)) = api.server_release().await
        && wanted > server
    {
        let remedy = "upgrade the control plane, and then assign the ConfigMap again";
        let cause =
            format!("{source}, key emulatedVersion: {wanted} is newer than the API server's {server}; {remedy}");
        return DesiredConfig::Unusable(source.clone(), ConfigError::refused(cause));
    }
    desired
}

/// Why a ConfigMap holds no configuration.
#[derive(Debug, thiserror::Error)]
enum KeyError {
    #[error("it has no key {0}")]
    Missing(&'static str),
    #[error("its key {0} is not text; save it as UTF-8")]
    NotText(&'static str),
}

impl ConfigMap {
    fn into_desired(self) -> DesiredConfig {
        match self.to_checkpoint() {
            Ok(checkpoint) => DesiredConfig::Found(checkpoint),
            Err(cause) => DesiredConfig::Unusable(
                self.metadata.clone(),
                ConfigError::refused(format!("{}: {cause}", self.metadata)),
            ),
        }
    }

    fn to_checkpoint(&self) -> Result<Checkpoint, KeyError> {
        let emulated_version = self.text("emulatedVersion")?;
        let no_changes = emulated_version.as_ref().map(|_| format!("apiVersion: {API_VERSION}\nkind: {KIND}\n"));
        let kubelet = self.text("kubelet")?.or(no_changes).ok_or(KeyError::Missing("kubelet"))?;
        let proxy = self.text("proxy")?;
        Ok(Checkpoint { source: self.metadata.clone(), kubelet, proxy, emulated_version })
    }

    /// Returns the value of a key. It also looks in `binaryData`, where kubectl puts a file that is not UTF-8.
    fn text(&self, key: &'static str) -> Result<Option<String>, KeyError> {
        let Some(encoded) = self.binary_data.get(key) else { return Ok(self.data.get(key).cloned()) };
        let text = BASE64_STANDARD.decode(encoded).ok().and_then(|bytes| document::text(&bytes).ok());
        text.map(Some).ok_or(KeyError::NotText(key))
    }
}
