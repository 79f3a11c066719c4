//! Passes the Node's pod CIDRs to the container runtime.

use keelet_config::Config;
use keelet_model::Node;
use tokio::sync::watch;
use tracing::info;

use crate::flow_control::BackOff;
use crate::problems::Problem;
use crate::runtime::Runtime;

/// Tells the runtime each change of the pod CIDRs, from which some runtimes build their network configuration.
pub async fn sync(runtime: &Runtime, config: &Config, mut node: watch::Receiver<Option<Node>>) {
    let mut applied = String::new();
    let mut back_off = BackOff::for_api();
    loop {
        let assigned = node.borrow_and_update().as_ref().map(|node| node.spec.pod_cidrs.join(","));
        let cidrs = assigned.unwrap_or_else(|| config.kubelet.pod_cidr.clone());
        if !cidrs.is_empty() && cidrs != applied {
            if let Err(error) = runtime.set_pod_cidr(&cidrs).await {
                Problem::PodCidrNotSet.report("", error);
                back_off.wait().await;
                continue;
            }
            Problem::PodCidrNotSet.clear("");
            info!(cidrs, "gave the runtime the pod CIDRs");
            applied = cidrs;
        }
        if node.changed().await.is_err() {
            return;
        }
    }
}
