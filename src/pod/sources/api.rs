//! The pods that are bound to this node in the API server.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use jiff::Timestamp;
use keelet_model::{Pod, Source, Unknown};
use serde_json::Value;
use serde_json::value::RawValue;
use tokio::sync::mpsc;
use tracing::error;

use super::{SourceInputs, Update, recalled, stamp};
use crate::client::events::EventRecorder;
use crate::client::watch::{Change, Watch};

pub async fn follow(inputs: Arc<SourceInputs>, updates: mpsc::Sender<Update>) {
    let selector = format!("spec.nodeName={}", inputs.config.node_name);
    let mut watch = Watch::<Box<RawValue>>::new(inputs.api.clone(), "/api/v1/pods", &selector).remembered();
    let mut seen = HashMap::new();
    let mut wait = Some(inputs.events.waiting_for("the API server's list of pods"));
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
                seen.retain(|uid, _| pods.iter().any(|pod| pod.meta.uid == *uid));
                if watch.is_recalled() {
                    recalled::update(&inputs.api, pods).await
                } else {
                    // Admission needs the Node's labels and taints, and its refusals are final.
                    if wait.take().is_some() {
                        let mut node = inputs.node.clone();
                        drop(inputs.events.during("the Node", node.wait_for(|node| node.uid.is_some())).await);
                    }
                    Update::All { source: Source::Api, pods, unreadable }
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
    /// What an event has named already.
    unknown: Vec<Unknown>,
}

/// The pod's UID, and the pod unless not even its outline can be read.
fn read(object: &RawValue, seen: &mut HashMap<String, Seen>, events: &EventRecorder) -> (String, Option<Arc<Pod>>) {
    let mut json: Value = object.get().parse().unwrap_or_default();
    let [uid, namespace, name] =
        ["uid", "namespace", "name"].map(|key| json["metadata"][key].as_str().unwrap_or_default().to_owned());
    let seen = seen.entry(uid.clone()).or_insert_with(|| Seen { first_at: Timestamp::now(), unknown: Vec::new() });
    stamp(&mut json, Source::Api, seen.first_at);
    match Pod::from_api(json) {
        Ok(pod) if super::is_usable_uid(&uid) => {
            if pod.unknown != seen.unknown && !pod.unknown.is_empty() {
                let named: Vec<String> = pod.unknown.iter().map(Unknown::to_string).collect();
                let message = format!("keelet does not act on: {}", named.join("; "));
                events.about_pod(&pod).warning("UnknownPodField", message);
                seen.unknown = pod.unknown.clone();
            }
            return (uid, Some(Arc::new(pod)));
        }
        Ok(_) => error!(namespace, name, uid, "a pod's UID cannot name a directory; leaving the pod alone"),
        Err(error) => error!(namespace, name, %error, "cannot understand a pod; leaving it alone"),
    }
    (uid, None)
}
