//! Runs `keelet from-pod` on a node, in a privileged pod.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::arguments::NodePod;
use crate::cluster::Cluster;
use crate::pod::{self, Pod};

const MANAGED_BY_LABEL: &str = "app.kubernetes.io/managed-by";
const MANAGER: &str = "kubectl-keelet";
const POLL_PERIOD: Duration = Duration::from_secs(1);
/// The time for the image's pull and the doctor's checks, beside what a command needs for itself.
const START_TIMEOUT: Duration = Duration::from_secs(300);
const HOST_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// How the pod's container has ended.
pub struct Outcome {
    pub exit_code: i32,
    pub log: String,
}

/// Runs the pod to its end, and deletes it. `arguments` are those of `keelet from-pod`, and `time` is what they may take.
pub async fn run(
    cluster: &Cluster,
    node: &str,
    settings: &NodePod,
    arguments: &[&str],
    time: Duration,
) -> Result<Outcome> {
    let pods = pod::in_namespace(cluster.namespace.as_deref().unwrap_or("kube-system"));
    // A command that was interrupted has left its pod.
    let filters = [
        ("labelSelector", &*format!("{MANAGED_BY_LABEL}={MANAGER}")),
        ("fieldSelector", &*format!("spec.nodeName={node}")),
    ];
    for earlier in cluster.list::<Pod>(&pods, &filters).await?.items {
        let is_going = earlier.metadata.deletion_timestamp.is_some();
        ensure!(
            earlier.has_ended() || is_going,
            "the pod {} is still at work there; wait for its end",
            earlier.full_name()
        );
        cluster.delete(&earlier.path()).await?;
    }
    let time = time + START_TIMEOUT;
    let pod: Pod =
        cluster.create(&pods, &manifest(node, settings, arguments, time)).await.context("cannot create its pod")?;
    let outcome = await_end(cluster, &pod.path(), time).await;
    let deletion = cluster.delete(&pod.path()).await;
    outcome.and_then(|outcome| deletion.map(|()| outcome))
}

/// The pod has no priority, so that it never takes another's place on a full node.
fn manifest(node: &str, settings: &NodePod, arguments: &[&str], time: Duration) -> Value {
    // Kubernetes would take `$(NAME)` in a flag for a variable.
    let flags = settings.flags.iter().map(|flag| flag.replace('$', "$$"));
    let words = ["keelet", "from-pod"].iter().chain(arguments).chain(&["--"]).map(|word| word.to_string());
    let container = json!({
        "name": "keelet",
        "image": settings.image,
        "command": words.chain(flags).collect::<Value>(),
        "env": [{"name": "PATH", "value": HOST_PATH}],
        "securityContext": {"privileged": true, "runAsUser": 0},
    });
    json!({
        "metadata": {"generateName": "kubectl-keelet-", "labels": {MANAGED_BY_LABEL: MANAGER}},
        "spec": {
            "nodeName": node,
            "containers": [container],
            "hostPID": true,
            "hostNetwork": true,
            "restartPolicy": "Never",
            // A pod that an interrupted command has left must not switch its node days later.
            "activeDeadlineSeconds": time.as_secs(),
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "tolerations": [{"operator": "Exists"}],
            "imagePullSecrets": settings.image_pull_secret.iter().map(|name| json!({"name": name})).collect::<Value>(),
        },
    })
}

async fn await_end(cluster: &Cluster, path: &str, time: Duration) -> Result<Outcome> {
    let deadline = Instant::now() + time;
    loop {
        let pod: Pod = cluster.get(path).await.context("cannot follow its pod")?;
        let state = pod.containers().next().map(|container| &container.state);
        if let Some(end) = state.and_then(|state| state.terminated.as_ref()) {
            let log = cluster.get_text(&format!("{path}/log")).await;
            let log =
                log.with_context(|| format!("its pod has exited with {}, and its log cannot be read", end.exit_code))?;
            return Ok(Outcome { exit_code: end.exit_code, log: log + &end.message });
        }
        let waiting = state.and_then(|state| state.waiting.as_ref());
        if let Some(waiting) = waiting.filter(|waiting| waiting.reason != "ContainerCreating") {
            bail!("its pod cannot start: {}: {}", waiting.reason, waiting.message);
        }
        ensure!(!pod.has_ended(), "its pod has failed: {}", pod.status.message);
        ensure!(Instant::now() < deadline, "its pod has not ended within {time:?}");
        sleep(POLL_PERIOD).await;
    }
}
