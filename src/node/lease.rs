//! Renews the Node's Lease, which is its heartbeat.
//!
//! Only the node writes it, every few seconds. So a Lease that is older than the last write shows a restore of etcd.

use std::time::Duration;

use http::StatusCode;
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1;
use keelet_model::{Node, ObjectMeta};
use serde::Deserialize;
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use crate::client::{ApiClient, Error, PartialObjectMetadata, resource_path};
use crate::flow_control::{BackOff, jittered};
use crate::problems::Problem;

const NAMESPACE: &str = "kube-node-lease";

/// Renews the Lease four times in its duration, whenever there is a Node to own it.
pub async fn renew(api: &ApiClient, name: &str, seconds: u32, mut node: watch::Receiver<Option<Node>>) {
    let mut lease = LeaseWriter { name, seconds, version: None, written_for: None };
    let mut back_off = BackOff::for_api();
    let mut is_failing = false;
    let mut last_duration = Duration::ZERO;
    loop {
        let found = node.wait_for(Option::is_some).await.map(|node| Some(node.as_ref()?.meta.uid.clone()));
        let Ok(Some(owner)) = found else { return };
        let started = Instant::now();
        let outcome = lease.write(&api.for_heartbeat(last_duration), owner).await;
        last_duration = started.elapsed();
        let was_failing = is_failing;
        is_failing = outcome.is_err();
        Problem::LeaseNotRenewed.set("", outcome.as_ref().err());
        match (&outcome, was_failing) {
            (Ok(()), _) => {
                back_off.reset();
                sleep(jittered(Duration::from_secs(seconds.into()) / 4, 0.04)).await;
            }
            // The first failure is retried at once.
            (Err(_), false) => {}
            (Err(_), true) => back_off.wait().await,
        }
    }
}

struct LeaseWriter<'a> {
    name: &'a str,
    seconds: u32,
    /// The resource version of the last write that got a response.
    version: Option<u64>,
    /// The UID of the Node that owns the Lease, or `None` unless the last write succeeded.
    written_for: Option<String>,
}

impl LeaseWriter<'_> {
    /// Patches only the time if the last write succeeded for the same Node, and else all fields. Creates a missing
    /// Lease.
    async fn write(&mut self, api: &ApiClient, owner: String) -> Result<(), Error> {
        let name = self.name;
        let path = resource_path::namespaced_object::<v1::Lease>(NAMESPACE, name);
        let now = format!("{:.6}", Timestamp::now());
        let owner_reference = json!({"apiVersion": "v1", "kind": "Node", "name": name, "uid": owner});
        let full_lease = json!({
            "metadata": {"name": name, "ownerReferences": [owner_reference]},
            "spec": {"holderIdentity": name, "leaseDurationSeconds": self.seconds, "renewTime": now},
        });
        let previous_owner = self.written_for.take();
        let is_renewal = previous_owner.as_ref() == Some(&owner);
        let mut patch = if is_renewal { json!({"spec": {"renewTime": now}}) } else { full_lease.clone() };
        if let Some(version) = self.version {
            patch["metadata"]["resourceVersion"] = version.to_string().into();
        }
        let mut outcome = api.patch::<PartialObjectMetadata>(&path, &patch).await;
        if outcome.as_ref().is_err_and(|error| error.is(StatusCode::CONFLICT)) {
            self.check_for_restore(api, &path).await?;
            outcome = api.patch(&path, &full_lease).await;
        }
        if outcome.as_ref().is_err_and(|error| error.is(StatusCode::NOT_FOUND)) {
            let last_written = self.version.take();
            if last_written.is_some() {
                api.restores.announce("the Node's lease has vanished");
            }
            outcome = api.create(&resource_path::namespaced_collection::<v1::Lease>(NAMESPACE), &full_lease).await;
        }
        self.version = outcome?.version;
        self.written_for = Some(owner);
        Ok(())
    }

    /// Announces a restore if the stored Lease is older than the last write. A newer one comes from an operator, or
    /// from a write whose response was lost.
    async fn check_for_restore(&mut self, api: &ApiClient, path: &str) -> Result<(), Error> {
        #[derive(Deserialize)]
        struct Stored {
            metadata: ObjectMeta,
        }

        let stored = api.get::<Stored>(path).await?.metadata.resource_version;
        let last_written = self.version.take();
        if stored < last_written {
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
            let full_lease = server.next().await;
            assert_eq!(full_lease.body["metadata"]["resourceVersion"], Value::Null);
            assert_eq!(full_lease.body["spec"]["holderIdentity"], "n");
            accept(full_lease, "52").await;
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

    #[tokio::test(start_paused = true)]
    async fn the_lease_is_renewed_four_times_in_its_duration() {
        let (mut server, _) = start();
        accept(server.next().await, "10").await;
        for _ in 0..5 {
            assert!(server.within(Duration::from_millis(9990)).await.is_none());
            let renewal = server.within(Duration::from_millis(420)).await.unwrap();
            assert_eq!(renewal.path, "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/n");
            assert_eq!(renewal.body["spec"].as_object().unwrap().keys().collect::<Vec<_>>(), ["renewTime"]);
            accept(renewal, "10").await;
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_missing_lease_is_created_and_shows_a_restore_only_if_it_had_existed() {
        let (mut server, restores) = start();
        for had_existed in [false, true] {
            server.next().await.reply(404, json!({})).await;
            let create = server.next().await;
            assert_eq!(create.method, "POST");
            assert_eq!(create.path, "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases");
            assert_eq!(create.body["spec"]["leaseDurationSeconds"], 40);
            assert_eq!(restores.has_changed().unwrap(), had_existed);
            accept(create, "10").await;
        }
    }

    #[tokio::test(start_paused = true)]
    async fn the_lease_waits_for_a_node_and_follows_its_uid() {
        let (api, mut server) = fake::start();
        let (node, receiver) = watch::channel(None);
        tokio::spawn(async move { renew(&api, "n", 40, receiver).await });
        assert!(server.within(Duration::from_secs(60)).await.is_none());
        for uid in ["first", "second"] {
            node.send_replace(Some(Node {
                meta: ObjectMeta { uid: uid.into(), ..ObjectMeta::default() },
                ..Node::default()
            }));
            let write = server.next().await;
            assert_eq!(write.body["metadata"]["ownerReferences"][0]["uid"], uid);
            accept(write, "10").await;
        }
    }
}
