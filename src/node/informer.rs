//! Watches this node's Node object, and publishes it to the other tasks.

use k8s_openapi::api::core::v1;
use keelet_model::Node;
use tokio::sync::watch;

use super::context::record_status_event;
use crate::client::events::EventRecorder;
use crate::client::reflector::{Change, Reflector};
use crate::client::{ApiClient, resource_path};
use crate::flow_control::RateLimiter;
use crate::problems::Problem;
use crate::supervisor;
use crate::watch_channel::send_if_different;

/// The informer of the Node. Clones share its one watch.
#[derive(Clone, Default)]
pub struct Informer {
    node: watch::Sender<Option<Node>>,
    /// Changes after each version that came from a list, which may be older than the one before.
    pub(super) lists: watch::Sender<()>,
    is_current: watch::Sender<bool>,
}

impl Informer {
    /// Each version of the Node. It is `None` if the Node does not exist or has not been listed yet.
    pub fn node(&self) -> watch::Receiver<Option<Node>> {
        self.node.subscribe()
    }

    /// Whether the Node has been listed, and the watch has not failed since the last version came.
    pub fn is_current(&self) -> watch::Receiver<bool> {
        self.is_current.subscribe()
    }

    /// Waits until the informer is current, and returns the Node if that exists.
    pub(super) async fn current(&self) -> Option<Node> {
        self.is_current().wait_for(|is_current| *is_current).await.ok()?;
        self.node.borrow().clone()
    }

    /// Starts the watch, unless the node is standalone.
    pub fn start(&self, api: &ApiClient, node_name: &str, events: &EventRecorder) {
        if !api.is_standalone() {
            // Lists have a back-off of their own, and must not queue behind the requests of pods.
            let api = api.with_rate_limiter(RateLimiter::new(0, 0));
            supervisor::spawn_vital("Node informer", self.clone().run(api, node_name.to_owned(), events.clone()));
        }
    }

    async fn run(self, api: ApiClient, node_name: String, events: EventRecorder) {
        let selector = format!("metadata.name={node_name}");
        let mut reflector =
            Reflector::<Node>::new(api, &resource_path::collection::<v1::Node>(), &selector).in_protobuf();
        let mut is_unschedulable = false;
        loop {
            let change = reflector.next_noting_errors(|| send_if_different(&self.is_current, false)).await;
            let is_list = matches!(change, Change::Listed(_));
            let next = change.into_only_object();
            if next.as_ref().is_some_and(|node| node.spec.unschedulable != is_unschedulable) {
                is_unschedulable = !is_unschedulable;
                let reason = if is_unschedulable { "NodeNotSchedulable" } else { "NodeSchedulable" };
                record_status_event(&events, &node_name, reason);
            }
            let is_gone = next.is_none();
            let existed = self.node.send_replace(next).is_some();
            if !is_gone {
                Problem::NodeDeleted.clear("");
            } else if existed {
                Problem::NodeDeleted.report("", "keelet registers the Node only at its start");
            }
            if is_list {
                self.lists.send_replace(());
            }
            send_if_different(&self.is_current, true);
        }
    }
}
