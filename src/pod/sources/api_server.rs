//! Watches the pods that are bound to this node in the API server.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core_v1;
use keelet_model::{Pod, PodSource, UnknownContent};
use serde_json::Value;
use serde_json::value::RawValue;
use tokio::sync::mpsc;

use super::annotations::annotate_source;
use super::inputs::SourceInputs;
use super::offline_cache;
use super::update::Update;
use crate::client::events::EventRecorder;
use crate::client::events::WaitReason;
use crate::client::protobuf::{self, FromProtobuf};
use crate::client::reflector::{Change, Reflector};
use crate::client::{self, resource_path};
use crate::problems::{Problem, ProblemGuard};
use crate::runtime::labels::is_usable_uid;
use serde::Deserialize;

/// A pod as text, which takes less memory during a list than a parsed one.
#[derive(Deserialize)]
struct PodJson(Box<RawValue>);

impl FromProtobuf for PodJson {
    const KIND: &str = "Pod";

    fn from_protobuf(object: &[u8]) -> Result<Self, client::Error> {
        protobuf::to_json(Self::KIND, object).map(Self)
    }
}

/// Sends each change, until the receiver is dropped.
pub async fn run(inputs: Arc<SourceInputs>, updates: mpsc::Sender<Update>) {
    let selector = format!("spec.nodeName={}", inputs.config.node_name);
    let mut watch =
        Reflector::<PodJson>::new(inputs.api.clone(), &resource_path::collection::<core_v1::Pod>(), &selector)
            .with_offline_cache()
            .in_protobuf();
    let mut seen = HashMap::new();
    let mut wait = Some(inputs.events.waiting_for(WaitReason::ApiServer, "the API server's list of pods"));
    loop {
        let update = match watch.next().await {
            Change::Listed(all) => {
                let mut pods = Vec::new();
                let mut unreadable = BTreeSet::new();
                for object in all {
                    match read(&object, &mut seen, &inputs.events) {
                        (_, Some(pod)) => pods.push(pod),
                        (uid, None) => drop(unreadable.insert(uid)),
                    }
                }
                seen.retain(|uid, _| unreadable.contains(uid) || pods.iter().any(|pod| pod.meta.uid == *uid));
                if watch.is_from_offline_cache() {
                    offline_cache::update(&inputs.api, pods).await
                } else {
                    // The first list waits for the Node, because admission needs its labels and taints, and a rejection
                    // is final.
                    if wait.is_some() {
                        wait = None;
                        let mut node = inputs.node.clone();
                        drop(
                            inputs
                                .events
                                .during(WaitReason::ApiServer, "the Node", node.wait_for(|node| node.uid.is_some()))
                                .await,
                        );
                    }
                    Update::All { source: PodSource::Api, pods, unreadable }
                }
            }
            Change::Applied(object) => match read(&object, &mut seen, &inputs.events) {
                (_, Some(pod)) => Update::Applied(pod),
                (_, None) => continue,
            },
            Change::Deleted(object) => {
                let (uid, _) = read(&object, &mut seen, &inputs.events);
                seen.remove(&uid);
                Update::Deleted(uid)
            }
        };
        if updates.send(update).await.is_err() {
            return;
        }
    }
}

/// What is remembered of a pod from one version to the next.
struct Seen {
    first_at: Timestamp,
    /// The unknown fields that an event has named already.
    unknown: Vec<UnknownContent>,
    unreadable: Option<ProblemGuard>,
}

/// Returns the pod's UID, and the pod unless not even the part that is needed to stop it can be read.
fn read(
    PodJson(object): &PodJson,
    seen: &mut HashMap<String, Seen>,
    events: &EventRecorder,
) -> (String, Option<Arc<Pod>>) {
    let mut json: Value = object.get().parse().unwrap_or_default();
    let [uid, namespace, name] =
        ["uid", "namespace", "name"].map(|key| json["metadata"][key].as_str().unwrap_or_default().to_owned());
    let seen = seen.entry(uid.clone()).or_insert_with(|| Seen {
        first_at: Timestamp::now(),
        unknown: Vec::new(),
        unreadable: None,
    });
    annotate_source(&mut json, PodSource::Api, seen.first_at);
    let problem = match Pod::from_api(json) {
        Ok(pod) if is_usable_uid(&uid) => {
            if pod.unknown != seen.unknown && !pod.unknown.is_empty() {
                let named: Vec<String> = pod.unknown.iter().map(UnknownContent::to_string).collect();
                let message = format!("keelet does not act on: {}", named.join("; "));
                events.about_pod(&pod).warning("UnknownPodField", message);
                seen.unknown = pod.unknown.clone();
            }
            seen.unreadable = None;
            return (uid, Some(Arc::new(pod)));
        }
        Ok(_) => format!("its UID {uid:?} cannot name a directory"),
        Err(error) => error.to_string(),
    };
    seen.unreadable.get_or_insert_with(|| Problem::PodUnreadable.about(format!("{namespace}/{name}"))).report(problem);
    (uid, None)
}
