//! The Node's lease, which is its heartbeat.

use std::time::Duration;

use http::StatusCode;
use jiff::Timestamp;
use serde_json::json;
use tokio::sync::watch;
use tokio::time::sleep;
use tracing::warn;

use super::Sources;
use crate::cluster::model::Node;
use crate::cluster::pacing::{BackOff, jittered};
use crate::cluster::{Error, Receipt};

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";

/// Renews it four times in its duration, for as long as there is a Node to own it.
pub async fn renew(sources: &Sources, mut node: watch::Receiver<Option<Node>>) {
    let seconds = sources.config.kubelet.node_lease_duration_seconds;
    let (mut back_off, mut is_failing) = (BackOff::for_api(), false);
    let mut written_for = None;
    loop {
        let found = node.wait_for(Option::is_some).await.map(|node| Some(node.as_ref()?.meta.uid.clone()));
        let Ok(Some(owner)) = found else { return };
        let outcome = write(sources, &owner, seconds, written_for.as_ref() == Some(&owner)).await;
        written_for = outcome.is_ok().then_some(owner);
        match (&outcome, std::mem::replace(&mut is_failing, outcome.is_err())) {
            (Ok(_), _) => {
                back_off.reset();
                sleep(jittered(Duration::from_secs(seconds.into()) / 4, 0.04)).await;
            }
            (Err(error), false) => warn!(%error, "cannot renew the Node's lease"),
            (Err(_), true) => back_off.wait().await,
        }
    }
}

/// A lease that `is_in_order` needs only the time.
async fn write(sources: &Sources, owner: &str, seconds: u32, is_in_order: bool) -> Result<Receipt, Error> {
    let (name, now) = (&sources.config.node_name, format!("{:.6}", Timestamp::now()));
    let renewal = json!({"spec": {"renewTime": now}});
    let lease = json!({
        "metadata": {"name": name, "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": name, "uid": owner}]},
        "spec": {"holderIdentity": name, "leaseDurationSeconds": seconds, "renewTime": now},
    });
    match sources.api.patch(&format!("{LEASES}/{name}"), if is_in_order { &renewal } else { &lease }).await {
        Err(error) if error.is(StatusCode::NOT_FOUND) => sources.api.create(LEASES, &lease).await,
        other => other,
    }
}
