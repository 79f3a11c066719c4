//! Tells whether a switch has disturbed any container of a node.

use std::collections::BTreeMap;

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};

use crate::cluster::Cluster;
use crate::pod::{ContainerStatus, PODS, Pod};

/// A container that has restarted within this time may be in a crash loop, and its next restart would prove nothing.
const STABLE_AGE: SignedDuration = SignedDuration::from_mins(10);
const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";

/// The ids of the containers that ran steadily, keyed by [`key`].
pub struct SteadyContainers(BTreeMap<(String, String), String>);

pub async fn pods_on(cluster: &Cluster, node: &str) -> Result<Vec<Pod>> {
    Ok(cluster.list(PODS, &[("fieldSelector", &format!("spec.nodeName={node}"))]).await?.items)
}

impl SteadyContainers {
    pub fn of(pods: &[Pod], now: Timestamp) -> Self {
        let is_steady = |container: &ContainerStatus| {
            let started_at = container.state.running.as_ref().and_then(|running| running.started_at);
            started_at.is_some_and(|time| container.restart_count == 0 || now.duration_since(time) >= STABLE_AGE)
        };
        let steady = all_containers(pods).filter(|(_, container)| is_steady(container));
        Self(steady.map(|(pod, container)| (key(pod, container), container.container_id.clone())).collect())
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Names those that have restarted or failed since. One that has succeeded, or whose pod was deleted, is not disturbed.
    pub fn disturbed_in(&self, pods: &[Pod]) -> Vec<String> {
        let is_disturbed = |(pod, container): &(&Pod, &ContainerStatus)| {
            let state = &container.state;
            let has_failed = state.waiting.is_some() || state.terminated.as_ref().is_some_and(|end| end.exit_code != 0);
            self.0.get(&key(pod, container)).is_some_and(|id| has_failed || *id != container.container_id)
        };
        let names = all_containers(pods).filter(is_disturbed);
        names.map(|(pod, container)| format!("{} of {}", container.name, pod.full_name())).collect()
    }
}

fn all_containers(pods: &[Pod]) -> impl Iterator<Item = (&Pod, &ContainerStatus)> {
    let staying = pods.iter().filter(|pod| pod.metadata.deletion_timestamp.is_none());
    staying.flat_map(|pod| pod.containers().map(move |container| (pod, container)))
}

/// A static pod that starts anew gets another mirror pod, so it is known by its name. Any other is known by its UID.
fn key(pod: &Pod, container: &ContainerStatus) -> (String, String) {
    let is_mirror = pod.metadata.annotations.contains_key(MIRROR_ANNOTATION);
    (if is_mirror { pod.full_name() } else { pod.metadata.uid.clone() }, container.name.clone())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn only_a_container_that_ran_steadily_can_be_disturbed() {
        let pod = |name: &str, uid: &str, id: &str, restarts: u32, state: &Value| -> Pod {
            let annotations = if name == "static" { json!({MIRROR_ANNOTATION: ""}) } else { json!({}) };
            let container = json!({"name": "c", "containerID": id, "restartCount": restarts, "state": state});
            let metadata =
                json!({"namespace": "n", "name": name, "uid": format!("{name}{uid}"), "annotations": annotations});
            serde_json::from_value(json!({"metadata": metadata, "status": {"containerStatuses": [container]}})).unwrap()
        };
        let now = Timestamp::UNIX_EPOCH;
        let running = json!({"running": {"startedAt": now}});
        let ended = |code: i32| json!({"terminated": {"exitCode": code}});
        let names = ["same", "restarted", "done", "killed", "replaced", "static", "looping"];
        let before = names.map(|name| pod(name, "1", "a", (name == "looping").into(), &running));
        let after = [
            pod("same", "1", "a", 0, &running),
            pod("restarted", "1", "b", 1, &running),
            pod("done", "1", "a", 0, &ended(0)),
            pod("killed", "1", "a", 0, &ended(137)),
            pod("replaced", "2", "b", 0, &running),
            pod("static", "2", "b", 0, &running),
            pod("looping", "1", "b", 2, &running),
        ];
        let disturbed = SteadyContainers::of(&before, now).disturbed_in(&after);
        assert_eq!(disturbed, ["c of n/restarted", "c of n/killed", "c of n/static"]);
    }
}
