//! Where pods come from: the API server, manifest files, and a URL.

mod api;
mod catalog;
mod edits;
mod files;
mod heritage;
mod inputs;
mod manifest;
mod recalled;
mod url;
mod validate;

use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::Timestamp;
use keelet_model::{Pod, SEEN_ANNOTATION, SOURCE_ANNOTATION, Source, document};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use self::catalog::Catalog;
pub use self::files::read_once;
pub use self::inputs::SourceInputs;
use self::manifest::NodeRules;
pub use self::validate::is_usable_uid;
use super::relist::Relist;
use crate::supervisor;

/// Ours: the file that a static pod came from. On its sandbox, it outlives a restart, and tells it from the kubelet's.
pub const MANIFEST_ANNOTATION: &str = "keelet.io/manifest";

pub enum Update {
    /// All that a source has. What `unreadable` names, by UID or by file, is neither wanted nor unwanted.
    All {
        source: Source,
        pods: Vec<Arc<Pod>>,
        unreadable: BTreeSet<String>,
    },
    /// The API server's pods as the offline cache has them, each with why it must not start until the server answers.
    Recalled(Vec<(Arc<Pod>, Option<String>)>),
    /// This and the next come from the API server, after its first `All`.
    Applied(Arc<Pod>),
    Deleted(String),
}

/// Starts every source. One that is not configured reports once that it has no pods.
pub fn start(inputs: &Arc<SourceInputs>, running: &Relist) -> mpsc::Receiver<Update> {
    let (updates, receiver) = mpsc::channel(64);
    let config = &inputs.config;
    let of_static_pods = heritage::before(updates.clone(), inputs.clone(), running);
    for source in Source::ALL {
        let updates = if source == Source::Api { updates.clone() } else { of_static_pods.clone() };
        match source {
            Source::Api if !inputs.api.is_standalone() => {
                supervisor::spawn("API pod source", api::follow(inputs.clone(), updates))
            }
            Source::File if !config.kubelet.static_pod_path.as_os_str().is_empty() => supervisor::spawn(
                "file pod source",
                files::follow(config.clone(), Catalog::new(NodeRules::of(config), running), updates),
            ),
            Source::Http if !config.kubelet.static_pod_url.is_empty() => {
                supervisor::spawn("URL pod source", url::follow(config.clone(), updates))
            }
            _ => supervisor::spawn("empty pod source", async move {
                drop(updates.send(Update::All { source, pods: Vec::new(), unreadable: BTreeSet::new() }).await);
            }),
        };
    }
    receiver
}

/// Notes on a pod where it came from and when. Its sandbox gets these annotations too.
fn stamp(pod: &mut Value, source: Source, seen: Timestamp) {
    let annotations = json!({SOURCE_ANNOTATION: source.name(), SEEN_ANNOTATION: format!("{seen:.9}")});
    document::merge(pod, json!({"metadata": {"annotations": annotations}}));
}
