//! Relists all pods in the runtime and on the disk, as the kubelet's PLEG does but rarely. It is a safety net, which
//! finds orphans and changes that no process exit announced.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use keelet_config::Config;
use keelet_host::{blocking, files, with_causes};
use keelet_model::{CONFIG_SOURCE_ANNOTATION, Pod, PodSource};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use super::metrics;
use crate::flow_control::BackOff;
use crate::problems::Problem;
use crate::runtime::cri::PodSandboxState;
use crate::runtime::labels::{MANIFEST_ANNOTATION, POD_NAME, POD_NAMESPACE, POD_UID, TERMINATION_GRACE, is_usable_uid};
use crate::runtime::{self, RELIST_THRESHOLD, Runtime};

/// The Node's readiness depends on relists, so a long `syncFrequency` does not make them rarer than this.
const LONGEST_PERIOD: Duration = Duration::from_secs(60);

/// The pods that one relist has found, keyed by UID.
pub type Relist = BTreeMap<String, RuntimePod>;

/// What the runtime shows of a pod. A pod that has only a directory has the default values.
#[derive(Clone, Debug, Default)]
pub struct RuntimePod {
    pub namespace: String,
    pub name: String,
    pub source: Option<PodSource>,
    /// The file of a static pod that keelet has started.
    pub manifest: Option<String>,
    pub is_running: bool,
    /// When its newest sandbox was created.
    pub created_at: Timestamp,
    grace_seconds: Option<i64>,
    /// It changes when a sandbox or a container has come, gone or changed its state.
    pub fingerprint: u64,
}

/// Why a relist has failed.
#[derive(Debug, thiserror::Error)]
enum RelistError {
    #[error("{}", with_causes(.0))]
    Directories(std::io::Error),
    #[error(transparent)]
    Runtime(#[from] runtime::Error),
    #[error("no list within {RELIST_THRESHOLD:?}")]
    Timeout,
}

impl RuntimePod {
    /// Returns enough of a pod to stop it gracefully.
    pub fn into_pod(self, uid: &str) -> Pod {
        let mut pod = Pod::default();
        pod.meta.uid = uid.into();
        pod.meta.namespace = self.namespace;
        pod.meta.name = self.name;
        pod.source = self.source.unwrap_or_default();
        pod.spec.termination_grace_period_seconds = self.grace_seconds;
        pod
    }

    fn add_to_fingerprint(&mut self, id: &str, state: i32) {
        let mut hasher = DefaultHasher::new();
        (id, state).hash(&mut hasher);
        self.fingerprint ^= hasher.finish();
    }
}

/// Sends a relist at growing intervals, until the receiver is dropped.
pub async fn run(config: Arc<Config>, runtime: Runtime, relists: mpsc::Sender<Relist>) {
    // The first relists come soon, because a sandbox that the previous keelet process asked for may appear only now.
    let mut period = BackOff::new(Duration::from_secs(2), LONGEST_PERIOD);
    loop {
        let _interval = metrics::RELIST_INTERVAL.with(&[]).start_timer();
        sleep(period.step().min(config.kubelet.sync_frequency.0)).await;
        let relist = once(&config, &runtime).await;
        if relists.send(relist).await.is_err() {
            return;
        }
    }
}

/// Relists once. It retries until the runtime and the directories have been read in full.
pub async fn once(config: &Config, runtime: &Runtime) -> Relist {
    let mut back_off = BackOff::new(Duration::from_millis(500), Duration::from_secs(10));
    loop {
        let timer = metrics::RELIST_DURATION.with(&[]).start_timer();
        runtime.pleg_health.record_start();
        // A call that is never answered must not keep the node from recovering, however long runtimeRequestTimeout is.
        let outcome = timeout(RELIST_THRESHOLD, try_relist(config, runtime)).await;
        timer.observe_duration();
        match outcome.unwrap_or(Err(RelistError::Timeout)) {
            Ok(relist) => {
                runtime.pleg_health.record_success();
                Problem::PodsNotListed.clear("");
                return relist;
            }
            Err(error) => {
                let error = error.to_string();
                Problem::PodsNotListed.report("", &error);
                runtime.pleg_health.record_failure(&error);
            }
        }
        back_off.wait().await;
    }
}

async fn try_relist(config: &Config, runtime: &Runtime) -> Result<Relist, RelistError> {
    let pods_dir = config.paths.pods();
    let logs_dir = config.paths.pod_logs.clone();
    let dirs = blocking(move || {
        let of_pods = files::names_in(&pods_dir)?.into_iter().filter(|name| pods_dir.join(name).is_dir());
        let of_logs = files::names_in(&logs_dir)?.into_iter().filter(|name| logs_dir.join(name).is_dir());
        Ok::<Vec<_>, std::io::Error>(
            of_pods.chain(of_logs.filter_map(|name| Some(name.splitn(3, '_').nth(2)?.into()))).collect(),
        )
    });
    let mut relist: Relist =
        dirs.await.map_err(RelistError::Directories)?.into_iter().map(|uid| (uid, RuntimePod::default())).collect();

    // A sandbox without the label was made by hand, and keelet must not stop it.
    for mut sandbox in runtime.list_sandboxes(None).await? {
        let Some(uid) = sandbox.labels.remove(POD_UID) else { continue };
        let runtime_pod = relist.entry(uid).or_default();
        runtime_pod.add_to_fingerprint(&sandbox.id, sandbox.state);
        runtime_pod.is_running |= sandbox.state() == PodSandboxState::SandboxReady;
        runtime_pod.namespace = sandbox.labels.remove(POD_NAMESPACE).unwrap_or_default();
        runtime_pod.name = sandbox.labels.remove(POD_NAME).unwrap_or_default();
        let source = sandbox.annotations.get(CONFIG_SOURCE_ANNOTATION);
        runtime_pod.source = PodSource::ALL.into_iter().find(|known| source.is_some_and(|name| name == known.name()));
        runtime_pod.manifest = sandbox.annotations.remove(MANIFEST_ANNOTATION).or(runtime_pod.manifest.take());
        runtime_pod.created_at =
            runtime_pod.created_at.max(Timestamp::from_nanosecond(sandbox.created_at.into()).unwrap_or_default());
    }
    for mut container in runtime.list_containers(None).await? {
        let Some(uid) = container.labels.remove(POD_UID) else { continue };
        let runtime_pod = relist.entry(uid).or_default();
        runtime_pod.add_to_fingerprint(&container.id, container.state);
        runtime_pod.grace_seconds = container.annotations.get(TERMINATION_GRACE).and_then(|text| text.parse().ok());
    }
    // A UID names a directory that will be removed.
    relist.retain(|uid, _| is_usable_uid(uid));
    Ok(relist)
}
