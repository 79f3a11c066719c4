//! Which of the pods in the offline cache may start. The cluster may have replaced any of them meanwhile.

use std::sync::Arc;

use keelet_model::{Pod, RestartPolicy};

use super::Update;
use crate::client::ApiClient;
use crate::volume::backing::{Backing, Lookup};

pub async fn update(api: &ApiClient, pods: Vec<Arc<Pod>>) -> Update {
    let mut judged = Vec::new();
    for pod in pods {
        let objection = objection(api, &pod).await;
        judged.push((pod, objection));
    }
    Update::Recalled(judged)
}

async fn objection(api: &ApiClient, pod: &Pod) -> Option<String> {
    let json = pod.to_json();
    if json["metadata"]["ownerReferences"].as_array().into_iter().flatten().any(|it| it["kind"] == "StatefulSet") {
        return Some("a member of a StatefulSet must not run twice".into());
    }
    if pod.spec.restart_policy == RestartPolicy::Never {
        return Some("under restartPolicy: Never, it must not run twice".into());
    }
    let movable = Backing::all_of(pod, Lookup::Remembered(api)).await.into_iter().find(Backing::can_move)?;
    Some(format!("another node may have taken its volume {}", movable.volume))
}
