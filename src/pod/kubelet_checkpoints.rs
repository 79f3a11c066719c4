//! The kubelet's two checkpoints of containers' sizes. keelet never reads them. It keeps them because a kubelet that
//! returns restarts containers that they lack.

use std::collections::BTreeMap;
use std::time::Duration;

use keelet_config::Paths;
use keelet_model::{Container, Requirements, StatusExt};
use serde_json::{Value, json};
use tokio::time::sleep;
use tracing::warn;

use super::{PodSnapshot, PodStore, Stage};
use crate::resources::checkpoint::Checkpoint;
use crate::runtime::labels::fnv1a;

/// Changes in a burst share a write.
const PAUSE: Duration = Duration::from_millis(250);

type Sizes = fn(&PodSnapshot, &Container) -> Value;

pub async fn keep_checkpoints(paths: &Paths, pods: &PodStore) {
    let allocated: Sizes = |_, container| json!(container.resources);
    let actuated: Sizes = |listing, container| {
        let given = listing.status.container(&container.name).and_then(|status| status.resources.as_ref());
        given.map_or_else(|| json!(container.resources), |given| json!(given))
    };
    let files = [("allocated_pods_state", allocated), ("actuated_pods_state", actuated)];
    let files = files.map(|(name, sizes)| (Checkpoint::new(paths.root.join(name)), sizes));
    let mut changes = pods.changes();
    pods.complete().await;
    loop {
        changes.mark_unchanged();
        for (file, sizes) in &files {
            let saved = file.save(|| checkpoint(entries(&pods.all(), *sizes))).await;
            saved.unwrap_or_else(|error| warn!(%error, "a kubelet that returns may restart containers"));
        }
        sleep(PAUSE).await;
        drop(changes.changed().await);
    }
}

/// A container that asks for nothing needs no entry.
fn entries(pods: &[PodSnapshot], sizes: Sizes) -> Value {
    let of_pod = |listing: &PodSnapshot| {
        let sized = listing.pod.containers().filter(|(_, container)| container.resources != Requirements::default());
        let all: BTreeMap<_, _> = sized.map(|(_, container)| (&container.name, sizes(listing, container))).collect();
        (!all.is_empty()).then(|| (listing.pod.meta.uid.clone(), json!({"ContainerResources": all})))
    };
    pods.iter().filter(|listing| listing.stage == Stage::Live).filter_map(of_pod).collect()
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
        let sizes = json!({"container1": {"requests": {"cpu": "1Ki", "memory": "1Ki"}}});
        let written: Value = checkpoint(json!({"pod1": {"ContainerResources": sizes}})).parse().unwrap();
        assert_eq!(written["checksum"], 1_178_570_812);
    }
}
