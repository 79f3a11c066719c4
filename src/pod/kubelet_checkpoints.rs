//! Writes the kubelet's two checkpoints of containers' resources. keelet never reads them. After a rollback to the
//! kubelet, it would restart the containers that they lack.

use std::collections::BTreeMap;
use std::time::Duration;

use keelet_config::Paths;
use keelet_model::{Container, PodStatusExt, ResourceRequirements};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{PodSnapshot, PodStore, Stage};
use crate::problems::Problem;
use crate::resources::checkpoint::Checkpoint;
use crate::runtime::labels::fnv1a;

/// Changes in a burst share a write.
const WRITE_INTERVAL: Duration = Duration::from_millis(250);

type ResourcesOf = fn(&PodSnapshot, &Container) -> Value;

/// Rewrites both files whenever pods change, from the time when all sources have been read.
pub async fn write_on_change(paths: &Paths, pods: &PodStore) {
    let allocated: ResourcesOf = |_, container| json!(container.resources);
    let actuated: ResourcesOf = |snapshot, container| {
        let actuated = snapshot.status.container(&container.name).and_then(|status| status.resources.as_ref());
        actuated.map_or_else(|| json!(container.resources), |actuated| json!(actuated))
    };
    let files = [("allocated_pods_state", allocated), ("actuated_pods_state", actuated)];
    let files = files.map(|(name, resources)| (Checkpoint::new(paths.root.join(name)), resources));
    let mut changes = pods.changes();
    pods.wait_for_sources().await;
    loop {
        changes.mark_unchanged();
        for (file, resources) in &files {
            let saved = file.save(|| checkpoint(entries(&pods.all(), *resources))).await;
            Problem::StateNotSaved.set("the sizes of containers, for a kubelet that returns", saved.err());
        }
        sleep(WRITE_INTERVAL).await;
        drop(changes.changed().await);
    }
}

/// A container that asks for nothing needs no entry.
fn entries(pods: &[PodSnapshot], resources: ResourcesOf) -> Value {
    let of_pod = |snapshot: &PodSnapshot| {
        let with_resources =
            snapshot.pod.containers().filter(|(_, container)| container.resources != ResourceRequirements::default());
        let all: BTreeMap<_, _> =
            with_resources.map(|(_, container)| (&container.name, resources(snapshot, container))).collect();
        let pod_level = Some(&snapshot.pod.spec.resources).filter(|given| **given != ResourceRequirements::default());
        let mut entry = json!({"ContainerResources": all});
        if let Some(pod_level) = pod_level {
            entry["PodLevelResources"] = json!(pod_level);
        }
        (!all.is_empty() || pod_level.is_some()).then(|| (snapshot.pod.meta.uid.clone(), entry))
    };
    pods.iter().filter(|snapshot| snapshot.stage == Stage::Live).filter_map(of_pod).collect()
}

fn checkpoint(entries: Value) -> String {
    let data = json!({"entries": entries}).to_string();
    json!({"checksum": fnv1a(&format!("(string){data}")), "data": data}).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_checksum_is_the_kubelets() {
        let resources = json!({"container1": {"requests": {"cpu": "1Ki", "memory": "1Ki"}}});
        let written: Value = checkpoint(json!({"pod1": {"ContainerResources": resources}})).parse().unwrap();
        assert_eq!(written["checksum"], 1_178_570_812);
    }
}
