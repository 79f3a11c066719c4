//! Static pods that the kubelet has started keep their UIDs. It derives them from Go's print of a struct, which nothing
//! else can repeat. So a manifest inherits the UID of the sandbox that it describes, and that is recorded.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tracing::{info, warn};

use super::{MANIFEST_ANNOTATION, Update, manifest};
use crate::cluster::model::{Container, Pod, Role, Source};
use crate::cri::{self, labels};
use crate::host::blocking;
use crate::pod::Shared;
use crate::pod::survey::Survey;
use crate::resources::checkpoint::Checkpoint;

const FORMAT_VERSION: u32 = 1;

#[derive(Default, Deserialize, Serialize)]
struct Record {
    version: u32,
    /// The kubelet's UID, by the one that keelet derives.
    uids: BTreeMap<String, String>,
}

struct Heritage {
    shared: Arc<Shared>,
    file: Checkpoint,
    record: Record,
    /// The UID and the age of each of the kubelet's pods that no manifest has been matched with, by namespace and name.
    unclaimed: BTreeMap<String, (String, Timestamp)>,
    /// The pods under their inherited UIDs, by the derived ones.
    heirs: BTreeMap<String, Arc<Pod>>,
}

/// Returns the way to `updates` for the sources of static pods.
pub fn before(updates: mpsc::Sender<Update>, shared: Arc<Shared>, found: &Survey) -> mpsc::Sender<Update> {
    let mut kubelets: Vec<_> = found.iter().filter(|(_, trace)| trace.manifest.is_none()).collect();
    kubelets.retain(|(_, trace)| matches!(trace.source, Some(Source::File | Source::Http)));
    kubelets.sort_by_key(|(_, trace)| (trace.is_running, trace.created_at));
    let named =
        kubelets.into_iter().map(|(uid, it)| (format!("{}/{}", it.namespace, it.name), (uid.clone(), it.created_at)));
    let (unclaimed, (sender, mut incoming)) = (named.collect(), mpsc::channel(1));
    tokio::spawn(async move {
        let mut heritage = Heritage::load(shared, unclaimed).await;
        while let Some(mut update) = incoming.recv().await {
            if let Update::All { pods, .. } = &mut update {
                for pod in pods.iter_mut().filter(|pod| pod.has_derived_uid) {
                    *pod = heritage.settle(pod).await.unwrap_or_else(|| pod.clone());
                }
            }
            drop(updates.send(update).await);
        }
    });
    sender
}

impl Heritage {
    async fn load(shared: Arc<Shared>, mut unclaimed: BTreeMap<String, (String, Timestamp)>) -> Self {
        let file = Checkpoint::new(shared.config.paths.own().join("static-pod-uids.json"));
        let (record, file) = blocking(|| (file.load(|record: &Record| record.version == FORMAT_VERSION), file)).await;
        let record = record.inspect_err(|error| warn!(%error, "cannot read the inherited UIDs of static pods"));
        let record = Record { version: FORMAT_VERSION, ..record.ok().flatten().unwrap_or_default() };
        unclaimed.retain(|_, (uid, _)| !record.uids.values().any(|claimed| claimed == uid));
        Self { shared, file, record, unclaimed, heirs: BTreeMap::new() }
    }

    /// The pod under its inherited UID, if it has one.
    async fn settle(&mut self, pod: &Pod) -> Option<Arc<Pod>> {
        let derived = &pod.meta.uid;
        if let Some((uid, created_at)) = self.unclaimed.remove(&pod.to_string()) {
            if self.describes(pod, &uid, created_at).await {
                info!(%pod, uid, "taking a static pod over from the kubelet");
                self.record.uids.insert(derived.clone(), uid);
                let saved = self.file.save(|| serde_json::json!(self.record).to_string()).await;
                saved.unwrap_or_else(|error| warn!(%error, "cannot record the UID of a static pod"));
            } else {
                info!(%pod, "a manifest has changed since the kubelet started its pod, which is replaced");
            }
        }
        if !self.heirs.contains_key(derived) {
            self.heirs.insert(derived.clone(), Arc::new(manifest::with_uid(pod, self.record.uids.get(derived)?)?));
        }
        self.heirs.get(derived).cloned()
    }

    /// A file that is older than the sandbox is what the kubelet has read. A newer one may only have been touched.
    async fn describes(&self, pod: &Pod, uid: &str, created_at: Timestamp) -> bool {
        let file = pod.meta.annotations.get(MANIFEST_ANNOTATION).filter(|_| pod.source == Source::File);
        let file = file.map(PathBuf::from);
        if blocking(move || changed_at(&file?)).await.is_some_and(|changed_at| changed_at < created_at) {
            return true;
        }
        cri::patiently(|| self.runs_as_described(pod, uid)).await
    }

    async fn runs_as_described(&self, pod: &Pod, uid: &str) -> Result<bool, cri::Error> {
        let (runtime, mut compared) = (&self.shared.runtime, Vec::new());
        for listed in runtime.containers(Some(uid)).await? {
            let Some((_, container)) = pod.container(&listed.name.unwrap_or_default().name) else { return Ok(false) };
            let Some(report) = runtime.container(&listed.id, true).await? else { continue };
            let made = report.info.get("info").and_then(|info| serde_json::from_str::<Info>(info).ok());
            let hash = labels::container_hash(&container.name, &container.image);
            if listed.annotations.get(labels::HASH) != Some(&hash) || !made.is_some_and(|it| it.config.fits(container))
            {
                return Ok(false);
            }
            compared.push(&container.name);
        }
        Ok(pod.containers().all(|(role, container)| role == Role::Init || compared.contains(&&container.name)))
    }
}

/// By the inode, because `mv` keeps a file's own time.
fn changed_at(file: &Path) -> Option<Timestamp> {
    let time = |facts: std::fs::Metadata| Timestamp::new(facts.ctime(), facts.ctime_nsec().try_into().ok()?).ok();
    Some(time(file.metadata().ok()?)?.max(time(file.symlink_metadata().ok()?)?))
}

/// What containerd tells of how a container was made.
#[derive(Deserialize)]
struct Info {
    config: Made,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Made {
    command: Vec<String>,
    args: Vec<String>,
    working_dir: String,
    envs: Vec<Variable>,
    mounts: Vec<Mount>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Variable {
    key: String,
    value: String,
}

#[derive(Deserialize)]
struct Mount {
    container_path: PathBuf,
}

impl Made {
    fn fits(&self, container: &Container) -> bool {
        let value = |name: &str| self.envs.iter().rfind(|found| found.key == name).map(|found| found.value.clone());
        let expanded = |word: &String| crate::pod::spec::expand(word, value);
        let is_mounted = |path| self.mounts.iter().any(|mount| mount.container_path == Path::new("/").join(path));
        container.command.iter().map(expanded).eq(self.command.iter().cloned())
            && container.args.iter().map(expanded).eq(self.args.iter().cloned())
            && container.working_dir == self.working_dir
            && container.volume_mounts.iter().all(|mount| is_mounted(&mount.mount_path))
            && container.env.iter().all(|variable| {
                value(&variable.name)
                    .is_some_and(|set| variable.value_from.is_some() || set == expanded(&variable.value))
            })
    }
}
