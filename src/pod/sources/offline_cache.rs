//! Which of the pods in the offline cache may start. The cluster may have replaced any of them meanwhile.

use std::sync::Arc;

use keelet_model::{Container, Pod, RestartPolicy};

use super::update::Update;
use crate::client::ApiClient;
use crate::volume::backing_storage::{BackingStorage, ObjectSource};

/// Pairs each cached pod with the reason why it has to wait for the API server, if there is one.
pub async fn update(api: &ApiClient, pods: Vec<Arc<Pod>>) -> Update {
    let mut cached = Vec::new();
    for pod in pods {
        let reason_to_wait = reason_to_wait(api, &pod).await;
        cached.push((pod, reason_to_wait));
    }
    Update::Cached(cached)
}

async fn reason_to_wait(api: &ApiClient, pod: &Pod) -> Option<String> {
    let json = pod.to_json();
    if json["metadata"]["ownerReferences"].as_array().into_iter().flatten().any(|it| it["kind"] == "StatefulSet") {
        return Some("a member of a StatefulSet must not run twice".into());
    }
    let runs_once = |container: &Container| container.restart_policy == Some(RestartPolicy::Never);
    if pod.spec.restart_policy == RestartPolicy::Never || pod.spec.containers.iter().any(runs_once) {
        return Some("under restartPolicy: Never, it must not run twice".into());
    }
    let movable = BackingStorage::all_of(pod, ObjectSource::OfflineCache(api))
        .await
        .into_iter()
        .find(BackingStorage::can_move)?;
    Some(format!("another node may have taken its volume {}", movable.volume))
}
