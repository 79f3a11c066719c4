//! Static pods that the kubelet has started keep their UIDs. The kubelet derives a UID from a struct as Go prints it,
//! which keelet cannot reproduce. So a manifest inherits the UID of the sandbox that it describes, and that is
//! recorded.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use keelet_host::blocking;
use keelet_model::{Pod, PodSource};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio::time::Instant;
use tracing::{info, warn};

use super::inputs::SourceInputs;
use super::manifest;
use super::manifest_changes::{self, KubeletPod};
use super::update::Update;
use crate::pod::relist::Relist;
use crate::resources::checkpoint::Checkpoint;
use crate::supervisor;

const FORMAT_VERSION: u32 = 1;
/// How long the manifests of one source wait, together, to be compared with their mirror pods.
const API_TIMEOUT: Duration = Duration::from_secs(15);

/// The content of `static-pod-uids.json`.
#[derive(Default, Deserialize, Serialize)]
struct Record {
    version: u32,
    /// The kubelet's UIDs, keyed by those that keelet derives.
    uids: BTreeMap<String, String>,
}

struct InheritedUids {
    inputs: Arc<SourceInputs>,
    file: Checkpoint,
    record: Record,
    /// The kubelet's pods that no manifest has been matched with, keyed by namespace and name.
    unmatched: BTreeMap<String, KubeletPod>,
    /// The pods under their inherited UIDs, keyed by the derived ones.
    pods: BTreeMap<String, Arc<Pod>>,
}

/// Starts a task that gives static pods their inherited UIDs and passes them on to `updates`. Returns its input.
pub fn start(updates: mpsc::Sender<Update>, inputs: Arc<SourceInputs>, relist: &Relist) -> mpsc::Sender<Update> {
    let mut kubelet_pods: Vec<_> = relist.iter().filter(|(_, runtime_pod)| runtime_pod.manifest.is_none()).collect();
    kubelet_pods.retain(|(_, runtime_pod)| matches!(runtime_pod.source, Some(PodSource::File | PodSource::Http)));
    kubelet_pods.sort_by_key(|(_, runtime_pod)| (runtime_pod.is_running, runtime_pod.created_at));
    let named = kubelet_pods.into_iter().map(|(uid, pod)| {
        (format!("{}/{}", pod.namespace, pod.name), KubeletPod { uid: uid.clone(), started_at: pod.created_at })
    });
    let unmatched = named.collect();
    let (sender, mut incoming) = mpsc::channel(1);
    supervisor::spawn("static pod UIDs", async move {
        let mut inherited = InheritedUids::load(inputs, unmatched).await;
        while let Some(mut update) = incoming.recv().await {
            if let Update::All { pods, .. } = &mut update {
                let deadline = Instant::now() + API_TIMEOUT;
                for pod in pods.iter_mut().filter(|pod| pod.has_derived_uid) {
                    *pod = inherited.with_inherited_uid(pod, deadline).await.unwrap_or_else(|| pod.clone());
                }
            }
            drop(updates.send(update).await);
        }
    });
    sender
}

impl InheritedUids {
    async fn load(inputs: Arc<SourceInputs>, mut unmatched: BTreeMap<String, KubeletPod>) -> Self {
        let file = Checkpoint::new(inputs.config.paths.keelet_state().join("static-pod-uids.json"));
        let (record, file) = blocking(|| (file.load(|record: &Record| record.version == FORMAT_VERSION), file)).await;
        let record = record.inspect_err(|error| warn!(%error, "cannot read the inherited UIDs of static pods"));
        let record = Record { version: FORMAT_VERSION, ..record.ok().flatten().unwrap_or_default() };
        unmatched.retain(|_, kubelet_pod| !record.uids.values().any(|inherited| *inherited == kubelet_pod.uid));
        Self { inputs, file, record, unmatched, pods: BTreeMap::new() }
    }

    /// Returns the pod under its inherited UID, if it has one.
    async fn with_inherited_uid(&mut self, pod: &Pod, deadline: Instant) -> Option<Arc<Pod>> {
        let derived = &pod.meta.uid;
        let unmatched = self.unmatched.remove(&pod.to_string());
        if let Some(kubelet_pod) = unmatched {
            if manifest_changes::has_changed(&self.inputs, pod, &kubelet_pod, deadline).await {
                info!(%pod, "a manifest has changed since the kubelet started its pod, which is replaced");
            } else {
                info!(%pod, uid = kubelet_pod.uid, "taking a static pod over from the kubelet");
                self.record.uids.insert(derived.clone(), kubelet_pod.uid);
                let saved = self.file.save(|| serde_json::json!(self.record).to_string()).await;
                saved.unwrap_or_else(|error| warn!(%error, "cannot record the UID of a static pod"));
            }
        }
        if !self.pods.contains_key(derived) {
            self.pods.insert(derived.clone(), Arc::new(manifest::with_uid(pod, self.record.uids.get(derived)?)?));
        }
        self.pods.get(derived).cloned()
    }
}
