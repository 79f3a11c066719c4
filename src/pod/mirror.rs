//! Creates and deletes mirror pods, which show static pods in the API.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use http::StatusCode;
use k8s_openapi::api::core::v1 as core_v1;
use keelet_model::{CONFIG_MIRROR_ANNOTATION, NodeFacts, Pod};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::client::{ApiClient, Error, PartialObjectMetadata, resource_path};
use crate::flow_control::BackOff;
use crate::problems::Problem;

/// A mirror pod that the watch has not shown within this time is created again. A restore of etcd may have undone it
/// unseen.
const WATCH_LAG: Duration = Duration::from_secs(30);

/// The mirror pods that have to be created or deleted.
#[derive(Clone, Default)]
pub struct MirrorPodChanges {
    /// Static pods that have no mirror pod.
    pub missing: Vec<Arc<Pod>>,
    /// Mirror pods to delete.
    pub stale: Vec<Arc<Pod>>,
}

impl PartialEq for MirrorPodChanges {
    fn eq(&self, other: &Self) -> bool {
        let uids = |pods: &[Arc<Pod>]| pods.iter().map(|pod| pod.meta.uid.clone()).collect::<Vec<_>>();
        uids(&self.missing) == uids(&other.missing) && uids(&self.stale) == uids(&other.stale)
    }
}

/// Carries out the latest `changes`, and retries until the pod manager sees them done.
pub async fn run(api: ApiClient, node: watch::Receiver<NodeFacts>, mut changes: watch::Receiver<MirrorPodChanges>) {
    let mut back_off = BackOff::for_api();
    loop {
        let MirrorPodChanges { missing, stale } = changes.borrow_and_update().clone();
        // The requests run concurrently, because a slow webhook holds up each of them.
        let deletions = stale.iter().map(async |mirror| api.delete(&mirror.api_path(), &mirror.meta.uid).await);
        let mut outcomes = join_all(deletions.collect::<Vec<_>>()).await;
        outcomes.extend(join_all(missing.iter().map(|pod| create(&api, &node, pod)).collect::<Vec<_>>()).await);
        let outcomes = stale.iter().chain(&missing).zip(outcomes);
        let problems: Vec<_> =
            outcomes.filter_map(|(pod, outcome)| Some(format!("{pod}: {}", outcome.err()?))).collect();
        Problem::MirrorPodNotSynced.set("", (!problems.is_empty()).then(|| problems.join("; ")));
        // Only the watch tells that a mirror pod has gone. An API server that has just started may deny that it exists.
        let is_done = problems.is_empty() && stale.is_empty();
        if is_done {
            back_off.reset();
        }
        tokio::select! {
            Ok(()) = changes.changed() => {}
            () = back_off.wait(), if !is_done => {}
            () = sleep(WATCH_LAG), if !missing.is_empty() => {}
            else => return,
        }
    }
}

async fn create(api: &ApiClient, node: &watch::Receiver<NodeFacts>, pod: &Pod) -> Result<(), Error> {
    let node = node.borrow().clone();
    let source = pod.to_json();
    let mut annotations = pod.meta.annotations.clone();
    annotations.insert(CONFIG_MIRROR_ANNOTATION.into(), pod.meta.uid.clone());
    let owner = json!({"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": node.uid, "controller": true});
    let metadata = json!({
        "name": pod.meta.name,
        "labels": pod.meta.labels,
        "annotations": annotations,
        "ownerReferences": [owner],
    });
    let path = resource_path::namespaced_collection::<core_v1::Pod>(&pod.meta.namespace);
    match api.create::<PartialObjectMetadata>(&path, &json!({"metadata": metadata, "spec": source["spec"]})).await {
        // The watch will show the pod that has the name. If that one is stale, the pod manager asks for its deletion.
        Err(error) if error.is(StatusCode::CONFLICT) => Ok(()),
        other => other.map(drop),
    }
}
