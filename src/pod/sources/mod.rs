//! Where pods come from: the API server, manifest files, and a URL.

mod annotations;
mod api_server;
mod files;
mod inherited_uids;
mod inputs;
mod manifest;
mod manifest_changes;
mod manifest_files;
mod offline_cache;
mod update;
mod url;
mod validation;

use std::collections::BTreeSet;
use std::sync::Arc;

use keelet_model::PodSource;
use tokio::sync::mpsc;

pub use self::files::read_once;
pub use self::inputs::SourceInputs;
use self::manifest::StaticPodConfig;
use self::manifest_files::ManifestFiles;
pub use self::update::Update;
use super::relist::Relist;
use crate::supervisor;

/// Starts every source. One that is not configured reports once that it has no pods. `running` is the first relist.
pub fn start(inputs: &Arc<SourceInputs>, running: &Relist) -> mpsc::Receiver<Update> {
    let (updates, receiver) = mpsc::channel(64);
    let config = &inputs.config;
    let of_static_pods = inherited_uids::start(updates.clone(), inputs.clone(), running);
    for source in PodSource::ALL {
        let updates = if source == PodSource::Api { updates.clone() } else { of_static_pods.clone() };
        match source {
            PodSource::Api if !inputs.api.is_standalone() => {
                supervisor::spawn("API pod source", api_server::run(inputs.clone(), updates))
            }
            PodSource::File if !config.kubelet.static_pod_path.as_os_str().is_empty() => supervisor::spawn(
                "file pod source",
                files::run(config.clone(), ManifestFiles::new(StaticPodConfig::of(config), running), updates),
            ),
            PodSource::Http if !config.kubelet.static_pod_url.is_empty() => {
                supervisor::spawn("URL pod source", url::run(config.clone(), updates))
            }
            _ => supervisor::spawn("empty pod source", async move {
                drop(updates.send(Update::All { source, pods: Vec::new(), unreadable: BTreeSet::new() }).await);
            }),
        };
    }
    receiver
}
