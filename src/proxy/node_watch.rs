//! Sends each version of the Node to the sync loop.
//!
//! The node's own informer has them too, and a second watch on every node would double what Nodes cost the API server.
//! So the proxier watches only while that informer fails, as it does when the node's certificate has expired.

use std::time::Duration;

use k8s_openapi::api::core::v1;
use keelet_model::Node;
use tokio::sync::mpsc::Sender;
use tokio::sync::watch;
use tokio::time::timeout;

use super::informers::FailureLog;
use super::input::Input;
use crate::client::reflector::Reflector;
use crate::client::{ApiClient, resource_path};

/// The first sync waits for the Node, so the informer gets no longer than this for its first list.
const FIRST_LIST_TIMEOUT: Duration = Duration::from_secs(1);

/// What the node's own informer publishes.
#[derive(Clone)]
pub struct SharedNode {
    pub node: watch::Receiver<Option<Node>>,
    /// Whether the informer has listed the Node, and its watch works.
    pub is_current: watch::Receiver<bool>,
}

/// Never returns. Without `shared`, the proxier always watches by itself.
pub async fn run(api: ApiClient, name: String, shared: Option<SharedNode>, inputs: Sender<Input>) {
    let Some(SharedNode { mut node, mut is_current }) = shared else { return watch_node(&api, &name, &inputs).await };
    timeout(FIRST_LIST_TIMEOUT, becomes(&mut is_current, true)).await.ok();
    loop {
        tokio::select! {
            biased;
            () = becomes(&mut is_current, true) => {}
            () = watch_node(&api, &name, &inputs) => {}
        }
        tokio::select! {
            () = becomes(&mut is_current, false) => {}
            () = relay(&mut node, &inputs) => {}
        }
    }
}

/// If the informer has gone, keelet is stopping, and this never returns.
async fn becomes(flag: &mut watch::Receiver<bool>, wanted: bool) {
    if flag.wait_for(|flag| *flag == wanted).await.is_err() {
        std::future::pending().await
    }
}

async fn relay(node: &mut watch::Receiver<Option<Node>>, inputs: &Sender<Input>) {
    node.mark_changed();
    while node.changed().await.is_ok() {
        let version = node.borrow_and_update().clone();
        inputs.send(Input::Node(version.map(Box::new))).await.ok();
    }
    std::future::pending().await
}

async fn watch_node(api: &ApiClient, name: &str, inputs: &Sender<Input>) {
    let selector = format!("metadata.name={name}");
    let mut watch = Reflector::<Node>::new(api.clone(), &resource_path::collection::<v1::Node>(), &selector)
        .starting_from_watch_cache()
        .with_offline_cache()
        .in_protobuf();
    let mut failures = FailureLog::new("Node");
    loop {
        let Some(change) = failures.unless_failed(watch.try_next().await) else { continue };
        inputs.send(Input::Node(change.into_only_object().map(Box::new))).await.ok();
    }
}

#[cfg(test)]
mod tests {
    use keelet_model::ObjectMeta;
    use tokio::sync::mpsc;

    use super::*;
    use crate::client::fake;

    const A_WHILE: Duration = Duration::from_secs(60);

    #[tokio::test(start_paused = true)]
    async fn the_proxier_watches_only_while_the_nodes_informer_does_not() {
        let (api, mut server) = fake::start();
        let (node, is_current) = (watch::Sender::new(None), watch::Sender::new(false));
        let shared = SharedNode { node: node.subscribe(), is_current: is_current.subscribe() };
        let (inputs, mut queue) = mpsc::channel(1);
        tokio::spawn(run(api, "n".into(), Some(shared), inputs));
        assert!(server.within(FIRST_LIST_TIMEOUT / 2).await.is_none());

        for round in ["first", "second"] {
            let own_list = server.within(FIRST_LIST_TIMEOUT).await.expect("the proxier's own list");
            assert!(own_list.path.starts_with("/api/v1/nodes?"), "{}", own_list.path);
            assert!(queue.is_empty());
            for uid in [round, "changed"] {
                let meta = ObjectMeta { uid: uid.into(), ..ObjectMeta::default() };
                node.send_replace(Some(Node { meta, ..Node::default() }));
                is_current.send_replace(true);
                assert!(matches!(queue.recv().await, Some(Input::Node(Some(sent))) if sent.meta.uid == uid));
            }
            drop(own_list);
            assert!(server.within(A_WHILE).await.is_none());
            is_current.send_replace(false);
        }
    }
}
