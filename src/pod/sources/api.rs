//! The pods that are bound to this node in the API server.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use jiff::Timestamp;
use serde_json::Value;
use serde_json::value::RawValue;
use tokio::sync::mpsc;
use tracing::error;

use super::{Shared, Update, recalled, stamp};
use crate::cluster::model::{Pod, Source};
use crate::cluster::watch::{Change, Watch};

pub async fn follow(shared: Arc<Shared>, updates: mpsc::Sender<Update>) {
    let selector = format!("spec.nodeName={}", shared.config.node_name);
    let mut watch = Watch::<Box<RawValue>>::new(shared.api.clone(), "/api/v1/pods", &selector).remembered();
    let (mut first_seen, mut wait) = (HashMap::new(), Some(shared.events.waiting_for("the API server's list of pods")));
    loop {
        let update = match watch.next().await {
            Change::Listed(all) => {
                let (mut pods, mut unreadable) = (Vec::new(), BTreeSet::new());
                for object in all {
                    match read(&object, &mut first_seen) {
                        (_, Some(pod)) => pods.push(pod),
                        (uid, None) => drop(unreadable.insert(uid)),
                    }
                }
                first_seen.retain(|uid, _| pods.iter().any(|pod| pod.meta.uid == *uid));
                if watch.is_recalled() {
                    recalled::update(&shared.api, pods).await
                } else {
                    // Admission needs the Node's labels and taints, and its refusals are final.
                    if wait.take().is_some() {
                        let mut node = shared.node.clone();
                        drop(shared.events.during("the Node", node.wait_for(|node| node.uid.is_some())).await);
                    }
                    Update::All { source: Source::Api, pods, unreadable }
                }
            }
            Change::Applied(object) => match read(&object, &mut first_seen) {
                (_, Some(pod)) => Update::Applied(pod),
                (_, None) => continue,
            },
            Change::Deleted(object) => {
                let (uid, _) = read(&object, &mut first_seen);
                first_seen.remove(&uid);
                Update::Deleted(uid)
            }
        };
        if updates.send(update).await.is_err() {
            return;
        }
    }
}

/// The pod's UID, and the pod unless it holds a value that only a later Kubernetes knows.
fn read(object: &RawValue, first_seen: &mut HashMap<String, Timestamp>) -> (String, Option<Arc<Pod>>) {
    let mut json: Value = object.get().parse().unwrap_or_default();
    let [uid, namespace, name] =
        ["uid", "namespace", "name"].map(|key| json["metadata"][key].as_str().unwrap_or_default().to_owned());
    stamp(&mut json, Source::Api, *first_seen.entry(uid.clone()).or_insert_with(Timestamp::now));
    match Pod::from_json(json, Source::Api) {
        Ok(pod) if super::is_usable_uid(&uid) => return (uid, Some(Arc::new(pod))),
        Ok(_) => error!(namespace, name, uid, "a pod's UID cannot name a directory; leaving the pod alone"),
        Err(error) => error!(namespace, name, %error, "cannot understand a pod; leaving it alone"),
    }
    (uid, None)
}
