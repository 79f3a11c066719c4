//! Watches this node's Node object, and publishes it to the other tasks.

use k8s_openapi::api::core::v1;
use keelet_model::Node;
use tokio::sync::watch;

use super::context::NodeContext;
use crate::client::reflector::{Change, Reflector};
use crate::client::resource_path;
use crate::problems::Problem;

/// Publishes each version of the Node to `node`. `lists` changes after each version that came from a list, which may be
/// older than the one before.
pub async fn run(context: &NodeContext, node: &watch::Sender<Option<Node>>, lists: watch::Sender<()>) {
    let selector = format!("metadata.name={}", context.config.node_name);
    let mut reflector =
        Reflector::<Node>::new(context.api.clone(), &resource_path::collection::<v1::Node>(), &selector).in_protobuf();
    let mut is_unschedulable = false;
    loop {
        let change = reflector.next().await;
        let is_list = matches!(change, Change::Listed(_));
        let next = match change {
            Change::Listed(mut all) => all.pop(),
            Change::Applied(found) => Some(found),
            Change::Deleted(_) => None,
        };
        if next.as_ref().is_some_and(|node| node.spec.unschedulable != is_unschedulable) {
            is_unschedulable = !is_unschedulable;
            context.record_status_event(if is_unschedulable { "NodeNotSchedulable" } else { "NodeSchedulable" });
        }
        let is_gone = next.is_none();
        let existed = node.send_replace(next).is_some();
        if !is_gone {
            Problem::NodeDeleted.clear("");
        } else if existed {
            Problem::NodeDeleted.report("", "keelet registers the Node only at its start");
        }
        if is_list {
            lists.send_replace(());
        }
    }
}
