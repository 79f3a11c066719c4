//! Computes the [`NodeFacts`], which are what admission and the pod workers need to know of the node.

use std::net::IpAddr;

use keelet_model::{Node, NodeFacts, ResourceAmounts, host_ips_of, is_extended_resource};
use tokio::sync::watch;

use super::context::NodeContext;
use super::{addresses, registration};

/// Publishes new facts whenever one of their inputs changes them.
pub async fn publish(
    context: &NodeContext,
    mut node: watch::Receiver<Option<Node>>,
    mut host_ips: watch::Receiver<Vec<IpAddr>>,
    facts: watch::Sender<NodeFacts>,
) {
    let mut pressure = context.pressure.clone();
    let mut is_shutting_down = context.is_shutting_down.clone();
    let mut devices = context.devices.clone();
    loop {
        tokio::select! {
            Ok(()) = node.changed() => {}
            Ok(()) = host_ips.changed() => {}
            Ok(()) = pressure.changed() => {}
            Ok(()) = is_shutting_down.changed() => {}
            Ok(()) = devices.changed() => {}
            else => return,
        }
        let next = compute(context, &host_ips.borrow(), node.borrow().as_ref());
        if *facts.borrow() != next {
            facts.send_replace(next);
        }
    }
}

/// Until the Node has been read, `node` is `None` and the configuration stands in for it.
pub fn compute(context: &NodeContext, host_ips: &[IpAddr], node: Option<&Node>) -> NodeFacts {
    let config = &context.config;
    let pressure = *context.pressure.borrow();
    let pressures =
        [(pressure.memory, "MemoryPressure"), (pressure.disk, "DiskPressure"), (pressure.pids, "PIDPressure")];
    let mut facts = NodeFacts {
        pressures: pressures.into_iter().filter_map(|(is_true, name)| is_true.then_some(name)).collect(),
        is_shutting_down: *context.is_shutting_down.borrow(),
        name: config.node_name.clone(),
        labels: registration::labels(config),
        ips: host_ips.to_vec(),
        allocatable: context.capacity.allocatable.clone(),
        ..NodeFacts::default()
    };
    if let Some(node) = node {
        facts.uid = Some(node.meta.uid.clone());
        facts.labels = node.meta.labels.clone();
        facts.taints = node.spec.taints.clone();
        let extended = node.status.capacity.iter().filter(|(name, _)| is_extended_resource(name));
        facts.allocatable.add(&ResourceAmounts::of(extended));
        if addresses::to_report(config, host_ips, &node.status.addresses).is_none() {
            facts.ips = host_ips_of(&node.status.addresses);
        }
    }
    // Unhealthy devices count too, so that a pod waits for its plugin instead of failing.
    facts.allocatable.0.extend(context.devices.borrow().counts().into_iter().map(|(name, count)| (name, count.all)));
    facts
}
