//! The Node's lease, which is its heartbeat.
//!
//! Only the node writes it, every few seconds. So a lease that is older than our last write shows a restore of etcd.

use std::time::Duration;

use http::StatusCode;
use jiff::Timestamp;
use keelet_model::{Meta, Node};
use serde::Deserialize;
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tracing::warn;

use crate::client::{ApiClient, Error, Receipt};
use crate::flow_control::{BackOff, jittered};

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";

/// Renews it four times in its duration, for as long as there is a Node to own it.
pub async fn renew(api: &ApiClient, name: &str, seconds: u32, mut node: watch::Receiver<Option<Node>>) {
    let mut lease = Lease { name, seconds, version: None, written_for: None };
    let mut back_off = BackOff::for_api();
    let mut is_failing = false;
    let mut last_took = Duration::ZERO;
    loop {
        let found = node.wait_for(Option::is_some).await.map(|node| Some(node.as_ref()?.meta.uid.clone()));
        let Ok(Some(owner)) = found else { return };
        let began = Instant::now();
        let outcome = lease.write(&api.for_heartbeat(last_took), owner).await;
        last_took = began.elapsed();
        match (&outcome, std::mem::replace(&mut is_failing, outcome.is_err())) {
            (Ok(()), _) => {
                back_off.reset();
                sleep(jittered(Duration::from_secs(seconds.into()) / 4, 0.04)).await;
            }
            (Err(error), false) => warn!(%error, "cannot renew the Node's lease"),
            (Err(_), true) => back_off.wait().await,
        }
    }
}

struct Lease<'a> {
    name: &'a str,
    seconds: u32,
    /// The resource version of our last write that was answered.
    version: Option<u64>,
    /// The UID of the Node that owns it. `None` unless the last write succeeded.
    written_for: Option<String>,
}

impl Lease<'_> {
    async fn write(&mut self, api: &ApiClient, owner: String) -> Result<(), Error> {
        let name = self.name;
        let path = format!("{LEASES}/{name}");
        let now = format!("{:.6}", Timestamp::now());
        let whole = json!({
            "metadata": {"name": name, "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": name, "uid": owner}]},
            "spec": {"holderIdentity": name, "leaseDurationSeconds": self.seconds, "renewTime": now},
        });
        let is_in_order = self.written_for.take().as_ref() == Some(&owner);
        let mut patch = if is_in_order { json!({"spec": {"renewTime": now}}) } else { whole.clone() };
        if let Some(version) = self.version {
            patch["metadata"]["resourceVersion"] = version.to_string().into();
        }
        let mut outcome = api.patch::<Receipt>(&path, &patch).await;
        if outcome.as_ref().is_err_and(|error| error.is(StatusCode::CONFLICT)) {
            self.check_for_restore(api, &path).await?;
            outcome = api.patch(&path, &whole).await;
        }
        if outcome.as_ref().is_err_and(|error| error.is(StatusCode::NOT_FOUND)) {
            if self.version.take().is_some() {
                api.restores.announce("the Node's lease has vanished");
            }
            outcome = api.create(LEASES, &whole).await;
        }
        self.version = outcome?.version;
        self.written_for = Some(owner);
        Ok(())
    }

    /// A newer lease is no restore: it comes from an operator, or from a write of ours whose reply was lost.
    async fn check_for_restore(&mut self, api: &ApiClient, path: &str) -> Result<(), Error> {
        #[derive(Deserialize)]
        struct Stored {
            metadata: Meta,
        }

        let stored = api.get::<Stored>(path).await?.metadata.resource_version;
        if stored < self.version.take() {
            api.restores.announce("the Node's lease is older than its last renewal");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::client::fake;
    use crate::client::fake::{Call, Server};

    fn start() -> (Server, watch::Receiver<()>) {
        let (api, server) = fake::start();
        let restores = api.restores.subscribe();
        tokio::spawn(async move {
            let node = watch::Sender::new(Some(Node::default()));
            renew(&api, "n", 40, node.subscribe()).await;
        });
        (server, restores)
    }

    /// Replies with the lease's metadata in protobuf. `version` has two digits.
    async fn accept(call: Call, version: &str) {
        call.begin(200, "").await.write(format!("k8s\0\x12\x06\x0a\x04\x32\x02{version}").as_bytes()).await;
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_lease_that_went_back_shows_a_restore() {
        for (stored, is_restore) in [("49", true), ("51", false)] {
            let (mut server, restores) = start();
            accept(server.next().await, "50").await;
            let renewal = server.next().await;
            assert_eq!(renewal.body["metadata"], json!({"resourceVersion": "50"}));
            renewal.reply(409, json!({})).await;
            server.next().await.reply(200, json!({"metadata": {"resourceVersion": stored}})).await;
            let whole = server.next().await;
            assert_eq!(whole.body["metadata"]["resourceVersion"], Value::Null);
            assert_eq!(whole.body["spec"]["holderIdentity"], "n");
            accept(whole, "52").await;
            assert_eq!(server.next().await.body["metadata"]["resourceVersion"], "52");
            assert_eq!(restores.has_changed().unwrap(), is_restore);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_renewal_is_soon_sent_again_and_a_slow_one_gets_its_time() {
        let (mut server, _) = start();
        let _unanswered = server.next().await;
        let mut slow = server.within(Duration::from_secs(11)).await.unwrap();
        for version in ["10", "11"] {
            sleep(Duration::from_secs(12)).await;
            accept(slow, version).await;
            slow = server.next().await;
            assert_eq!(slow.body["metadata"]["resourceVersion"], version);
        }
    }
}
