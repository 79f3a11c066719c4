//! What the cluster asks for: the Node's label, and the ConfigMap that it names.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keelet_model::{Node, document};
use serde::Deserialize;
use tokio::sync::watch;
use tokio::time::Instant;

use super::checkpoint::{Checkpoint, NAMESPACE, Reference};
use super::status::Problem;
use crate::client::ApiClient;
use crate::client::watch::{Change, Watch};
use crate::flow_control::BackOff;
use crate::supervisor;

const LABEL: &str = "keelet.io/config";
/// An API server that has just started refuses everyone for a moment.
const PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, PartialEq)]
pub enum Wanted {
    Local,
    Found(Checkpoint),
    Unusable(Reference, Problem),
}

impl Wanted {
    pub fn reference(&self) -> Option<&Reference> {
        match self {
            Self::Local => None,
            Self::Found(Checkpoint { source, .. }) | Self::Unusable(source, _) => Some(source),
        }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ConfigMap {
    metadata: Reference,
    #[serde(default)]
    data: BTreeMap<String, String>,
    #[serde(default)]
    binary_data: BTreeMap<String, String>,
}

/// `None` until the cluster has been read. While there is no Node or no API server, the last answer stands.
pub fn follow(api: ApiClient, mut node: watch::Receiver<Option<Node>>) -> watch::Receiver<Option<Wanted>> {
    let (sender, receiver) = watch::channel(None);
    supervisor::spawn("config source", async move {
        let publish = |wanted: Wanted| {
            sender.send_if_modified(|old| old.replace(wanted.clone()) != Some(wanted));
        };
        let mut followed: Option<Option<String>> = None;
        loop {
            let label_of = |node: &Option<Node>| Some(node.as_ref()?.meta.labels.get(LABEL).cloned());
            let follow_label = async {
                match &followed {
                    Some(Some(name)) => match watch_config_map(&api, name, publish).await {},
                    Some(None) => publish(Wanted::Local),
                    None => {}
                }
                std::future::pending().await
            };
            let relabelled = async {
                let found = node.wait_for(|node| node.is_some() && label_of(node) != followed).await;
                found.ok().and_then(|node| label_of(&node))
            };
            followed = tokio::select! {
                () = follow_label => return,
                label = relabelled => if label.is_some() { label } else { return },
            };
        }
    });
    receiver
}

async fn watch_config_map(api: &ApiClient, name: &str, publish: impl Fn(Wanted)) -> Infallible {
    let unread = Reference { name: name.into(), ..Reference::default() };
    let unusable =
        |reason, cause: String| Wanted::Unusable(unread.clone(), Problem::new(reason, format!("{unread} {cause}")));
    let collection = format!("/api/v1/namespaces/{NAMESPACE}/configmaps");
    let selector = format!("metadata.name={name}");
    let mut back_off = BackOff::for_api();
    let mut refused_since = None;
    let mut watch = Watch::<ConfigMap>::new(api.clone(), &collection, &selector);
    loop {
        let found = match watch.try_next().await {
            Ok(Change::Listed(mut all)) => all.pop(),
            Ok(Change::Applied(found)) => Some(found),
            Ok(Change::Deleted(_)) => None,
            Err(error) if error.is_transient() => {
                refused_since = None;
                continue;
            }
            Err(error) => {
                if refused_since.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
                    publish(unusable("Unreadable", format!("cannot be read; apply keelet's RBAC manifest: {error}")));
                }
                // Only a new list tells that the refusal has ended.
                watch = Watch::new(api.clone(), &collection, &selector);
                back_off.wait().await;
                continue;
            }
        };
        refused_since = None;
        publish(found.map_or_else(|| unusable("NotFound", "does not exist".into()), ConfigMap::into_wanted));
    }
}

impl ConfigMap {
    fn into_wanted(self) -> Wanted {
        let keys =
            self.text("kubelet").and_then(|kubelet| Ok((kubelet.ok_or("it has no key kubelet")?, self.text("proxy")?)));
        match keys {
            Ok((kubelet, proxy)) => Wanted::Found(Checkpoint { source: self.metadata, kubelet, proxy }),
            Err(cause) => {
                Wanted::Unusable(self.metadata.clone(), Problem::refused(format!("{}: {cause}", self.metadata)))
            }
        }
    }

    /// kubectl puts a file that is not UTF-8 under `binaryData`.
    fn text(&self, key: &str) -> Result<Option<String>, String> {
        let Some(encoded) = self.binary_data.get(key) else { return Ok(self.data.get(key).cloned()) };
        let text = BASE64_STANDARD.decode(encoded).ok().and_then(|bytes| document::text(&bytes).ok());
        text.map(Some).ok_or_else(|| format!("its key {key} is not text; save it as UTF-8"))
    }
}
