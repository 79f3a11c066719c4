//! Static pods that the kubelet has started keep their UIDs. It derives them from Go's print of a struct, which nothing
//! else can repeat. So a manifest inherits the UID of the sandbox that it describes, and that is recorded.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use keelet_host::blocking;
use keelet_model::{Pod, Source};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio::time::Instant;
use tracing::{info, warn};

use super::edits::Started;
use super::{SourceInputs, Update, edits, manifest};
use crate::pod::relist::Relist;
use crate::resources::checkpoint::Checkpoint;
use crate::supervisor;

const FORMAT_VERSION: u32 = 1;
/// How long the manifests of one source wait, together, for the API server's word on whether they were edited.
const API_PATIENCE: Duration = Duration::from_secs(15);

#[derive(Default, Deserialize, Serialize)]
struct Record {
    version: u32,
    /// The kubelet's UID, by the one that keelet derives.
    uids: BTreeMap<String, String>,
}

struct Heritage {
    inputs: Arc<SourceInputs>,
    file: Checkpoint,
    record: Record,
    /// The kubelet's pods that no manifest has been matched with, by namespace and name.
    unclaimed: BTreeMap<String, Started>,
    /// The pods under their inherited UIDs, by the derived ones.
    heirs: BTreeMap<String, Arc<Pod>>,
}

/// Returns the way to `updates` for the sources of static pods.
pub fn before(updates: mpsc::Sender<Update>, inputs: Arc<SourceInputs>, found: &Relist) -> mpsc::Sender<Update> {
    let mut kubelets: Vec<_> = found.iter().filter(|(_, runtime_pod)| runtime_pod.manifest.is_none()).collect();
    kubelets.retain(|(_, runtime_pod)| matches!(runtime_pod.source, Some(Source::File | Source::Http)));
    kubelets.sort_by_key(|(_, runtime_pod)| (runtime_pod.is_running, runtime_pod.created_at));
    let named = kubelets
        .into_iter()
        .map(|(uid, it)| (format!("{}/{}", it.namespace, it.name), Started { uid: uid.clone(), at: it.created_at }));
    let unclaimed = named.collect();
    let (sender, mut incoming) = mpsc::channel(1);
    supervisor::spawn("static pod UIDs", async move {
        let mut heritage = Heritage::load(inputs, unclaimed).await;
        while let Some(mut update) = incoming.recv().await {
            if let Update::All { pods, .. } = &mut update {
                let deadline = Instant::now() + API_PATIENCE;
                for pod in pods.iter_mut().filter(|pod| pod.has_derived_uid) {
                    *pod = heritage.settle(pod, deadline).await.unwrap_or_else(|| pod.clone());
                }
            }
            drop(updates.send(update).await);
        }
    });
    sender
}

impl Heritage {
    async fn load(inputs: Arc<SourceInputs>, mut unclaimed: BTreeMap<String, Started>) -> Self {
        let file = Checkpoint::new(inputs.config.paths.own().join("static-pod-uids.json"));
        let (record, file) = blocking(|| (file.load(|record: &Record| record.version == FORMAT_VERSION), file)).await;
        let record = record.inspect_err(|error| warn!(%error, "cannot read the inherited UIDs of static pods"));
        let record = Record { version: FORMAT_VERSION, ..record.ok().flatten().unwrap_or_default() };
        unclaimed.retain(|_, started| !record.uids.values().any(|claimed| *claimed == started.uid));
        Self { inputs, file, record, unclaimed, heirs: BTreeMap::new() }
    }

    /// The pod under its inherited UID, if it has one.
    async fn settle(&mut self, pod: &Pod, deadline: Instant) -> Option<Arc<Pod>> {
        let derived = &pod.meta.uid;
        if let Some(started) = self.unclaimed.remove(&pod.to_string()) {
            if edits::is_edited(&self.inputs, pod, &started, deadline).await {
                info!(%pod, "a manifest has changed since the kubelet started its pod, which is replaced");
            } else {
                info!(%pod, uid = started.uid, "taking a static pod over from the kubelet");
                self.record.uids.insert(derived.clone(), started.uid);
                let saved = self.file.save(|| serde_json::json!(self.record).to_string()).await;
                saved.unwrap_or_else(|error| warn!(%error, "cannot record the UID of a static pod"));
            }
        }
        if !self.heirs.contains_key(derived) {
            self.heirs.insert(derived.clone(), Arc::new(manifest::with_uid(pod, self.record.uids.get(derived)?)?));
        }
        self.heirs.get(derived).cloned()
    }
}
