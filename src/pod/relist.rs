//! The safety net: a slow look at everything on the node, which finds orphans and changes that no exit announced.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use keelet_config::Config;
use keelet_host::{blocking, files, with_causes};
use keelet_model::{Pod, SOURCE_ANNOTATION, Source};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::metrics;
use super::sources::MANIFEST_ANNOTATION;
use crate::flow_control::BackOff;
use crate::runtime::labels::{POD_NAME, POD_NAMESPACE, POD_UID, TERMINATION_GRACE};
use crate::runtime::wire::PodSandboxState;
use crate::runtime::{RELIST_THRESHOLD, Runtime};

/// The Node's readiness rests on these looks, so a long `syncFrequency` does not make them rarer than this.
const LONGEST_PERIOD: Duration = Duration::from_secs(60);

/// By pod UID.
pub type Relist = BTreeMap<String, RuntimePod>;

/// What the node shows of a pod. Of one that has only a directory, nothing is known.
#[derive(Clone, Debug, Default)]
pub struct RuntimePod {
    pub namespace: String,
    pub name: String,
    pub source: Option<Source>,
    pub manifest: Option<String>,
    pub is_running: bool,
    /// Of its newest sandbox.
    pub created_at: Timestamp,
    grace_seconds: Option<i64>,
    /// Differs when a sandbox or a container has come, gone or changed its state.
    pub fingerprint: u64,
}

impl RuntimePod {
    /// Enough of a pod to end it properly.
    pub fn into_pod(self, uid: &str) -> Pod {
        let mut pod = Pod::default();
        pod.meta.uid = uid.into();
        pod.meta.namespace = self.namespace;
        pod.meta.name = self.name;
        pod.source = self.source.unwrap_or_default();
        pod.spec.termination_grace_period_seconds = self.grace_seconds;
        pod
    }

    fn note(&mut self, id: &str, state: i32) {
        let mut hasher = DefaultHasher::new();
        (id, state).hash(&mut hasher);
        self.fingerprint ^= hasher.finish();
    }
}

pub async fn repeat(config: Arc<Config>, runtime: Runtime, surveys: mpsc::Sender<Relist>) {
    // A sandbox that the process before this one has asked for may appear only now.
    let mut pace = BackOff::new(Duration::from_secs(2), LONGEST_PERIOD);
    loop {
        let _interval = metrics::RELIST_INTERVAL.with_label_values::<&str>(&[]).start_timer();
        sleep(pace.step().min(config.kubelet.sync_frequency.0)).await;
        if surveys.send(take(&config, &runtime).await).await.is_err() {
            return;
        }
    }
}

/// Waits until the node can be read in full.
pub async fn take(config: &Config, runtime: &Runtime) -> Relist {
    let mut back_off = BackOff::new(Duration::from_millis(500), Duration::from_secs(10));
    loop {
        let timer = metrics::RELIST_DURATION.with_label_values::<&str>(&[]).start_timer();
        runtime.relists.note_start();
        // A call that is never answered must not keep the node from recovering, however long runtimeRequestTimeout is.
        let outcome = timeout(RELIST_THRESHOLD, try_take(config, runtime)).await;
        timer.observe_duration();
        match outcome.unwrap_or_else(|_| Err(format!("no list within {RELIST_THRESHOLD:?}"))) {
            Ok(relist) => {
                runtime.relists.note_success();
                return relist;
            }
            Err(error) => {
                warn!(error, "cannot list the node's pods");
                runtime.relists.note_failure(&error);
            }
        }
        back_off.wait().await;
    }
}

async fn try_take(config: &Config, runtime: &Runtime) -> Result<Relist, String> {
    let pods_dir = config.paths.pods();
    let logs_dir = config.paths.pod_logs.clone();
    let dirs = blocking(move || {
        let own = files::names_in(&pods_dir)?.into_iter().filter(|name| pods_dir.join(name).is_dir());
        let of_logs = files::names_in(&logs_dir)?.into_iter().filter(|name| logs_dir.join(name).is_dir());
        Ok::<Vec<_>, std::io::Error>(
            own.chain(of_logs.filter_map(|name| Some(name.splitn(3, '_').nth(2)?.into()))).collect(),
        )
    });
    let mut relist: Relist =
        dirs.await.map_err(|error| with_causes(&error))?.into_iter().map(|uid| (uid, RuntimePod::default())).collect();

    // A sandbox without the label was made by hand, and is not ours to stop.
    for mut sandbox in runtime.list_sandboxes(None).await.map_err(|error| error.to_string())? {
        let Some(uid) = sandbox.labels.remove(POD_UID) else { continue };
        let runtime_pod = relist.entry(uid).or_default();
        runtime_pod.note(&sandbox.id, sandbox.state);
        runtime_pod.is_running |= sandbox.state() == PodSandboxState::SandboxReady;
        runtime_pod.namespace = sandbox.labels.remove(POD_NAMESPACE).unwrap_or_default();
        runtime_pod.name = sandbox.labels.remove(POD_NAME).unwrap_or_default();
        let source = sandbox.annotations.get(SOURCE_ANNOTATION);
        runtime_pod.source = Source::ALL.into_iter().find(|known| source.is_some_and(|name| name == known.name()));
        runtime_pod.manifest = sandbox.annotations.remove(MANIFEST_ANNOTATION).or(runtime_pod.manifest.take());
        runtime_pod.created_at =
            runtime_pod.created_at.max(Timestamp::from_nanosecond(sandbox.created_at.into()).unwrap_or_default());
    }
    for mut container in runtime.list_containers(None).await.map_err(|error| error.to_string())? {
        let Some(uid) = container.labels.remove(POD_UID) else { continue };
        let runtime_pod = relist.entry(uid).or_default();
        runtime_pod.note(&container.id, container.state);
        runtime_pod.grace_seconds = container.annotations.get(TERMINATION_GRACE).and_then(|text| text.parse().ok());
    }
    // A UID names a directory that will be removed.
    relist.retain(|uid, _| super::sources::is_usable_uid(uid));
    Ok(relist)
}
