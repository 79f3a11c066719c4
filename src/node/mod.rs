//! The Node object and its lease.
//!
//! One task watches the Node and tells the pods its [`NodeFacts`]. Another registers it and owns its [`status`].

mod addresses;
mod lease;
mod oom;
mod registration;
mod report;
mod status;

use std::net::IpAddr;
use std::sync::Arc;

use keelet_config::Config;
use keelet_host::machine::Machine;
use keelet_model::{Amounts, Node, NodeFacts, ips_among, is_extended_resource};
use tokio::sync::watch;
use tracing::{info, warn};

use crate::client::ApiClient;
use crate::client::events::EventRecorder;
use crate::client::watch::{Change, Watch};
use crate::eviction::pressure::Pressure;
use crate::flow_control::{BackOff, RateLimiter};
use crate::resources::Capacity;
use crate::resources::devices::Ledger;
use crate::runtime::Runtime;
use crate::{runtime, volume};

/// All that the Node is made from.
pub struct Sources {
    pub config: Arc<Config>,
    pub machine: Arc<Machine>,
    pub capacity: Capacity,
    pub api: ApiClient,
    pub events: EventRecorder,
    pub runtime: Runtime,
    pub runtime_health: watch::Receiver<runtime::Health>,
    pub pressure: watch::Receiver<Pressure>,
    pub is_shutting_down: watch::Receiver<bool>,
    pub devices: watch::Receiver<Ledger>,
    /// Where the watched Node goes, for all who read it.
    pub node: watch::Sender<Option<Node>>,
    pub volumes: volume::NodeLink,
}

/// Returns the facts, which need no API server, and the task that keeps them and the Node current.
pub async fn start(mut sources: Sources) -> (watch::Receiver<NodeFacts>, impl Future<Output = ()>) {
    let kubelet = &sources.config.kubelet;
    // Heartbeats must never queue behind pods.
    sources.api = sources.api.throttled_by(RateLimiter::new(kubelet.kube_api_qps, kubelet.kube_api_burst));
    let own_ips = addresses::monitor(sources.config.clone()).await;
    let (facts, receiver) = watch::channel(facts_of(&sources, &own_ips.borrow(), None));
    let upkeep = async move {
        let node = sources.node.clone();
        let in_cluster = async {
            if !sources.api.is_standalone() {
                let lists = watch::Sender::new(());
                let report = report::run(&sources, node.subscribe(), lists.subscribe(), own_ips.clone());
                let seconds = sources.config.kubelet.node_lease_duration_seconds;
                let lease = lease::renew(&sources.api, &sources.config.node_name, seconds, node.subscribe());
                tokio::join!(follow(&sources, &node, lists), report, lease);
            }
        };
        let tell_pods = tell_pods(&sources, node.subscribe(), own_ips.clone(), facts);
        tokio::join!(in_cluster, tell_pods, tell_runtime(&sources, node.subscribe()), oom::report(&sources.events));
    };
    (receiver, upkeep)
}

impl Sources {
    fn node_path(&self) -> String {
        format!("/api/v1/nodes/{}", self.config.node_name)
    }

    fn record_status_event(&self, reason: &str) {
        self.events.normal(reason, format!("Node {} status is now: {reason}", self.config.node_name));
    }
}

/// `lists` changes after each Node that came from a list, and so need not follow from the one before.
async fn follow(sources: &Sources, node: &watch::Sender<Option<Node>>, lists: watch::Sender<()>) {
    let selector = format!("metadata.name={}", sources.config.node_name);
    let mut watch = Watch::<Node>::new(sources.api.clone(), "/api/v1/nodes", &selector);
    let mut is_unschedulable = false;
    loop {
        let change = watch.next().await;
        let is_list = matches!(change, Change::Listed(_));
        let next = match change {
            Change::Listed(mut all) => all.pop(),
            Change::Applied(found) => Some(found),
            Change::Deleted(_) => None,
        };
        if next.as_ref().is_some_and(|node| node.spec.unschedulable != is_unschedulable) {
            is_unschedulable = !is_unschedulable;
            sources.record_status_event(if is_unschedulable { "NodeNotSchedulable" } else { "NodeSchedulable" });
        }
        let is_gone = next.is_none();
        if node.send_replace(next).is_some() && is_gone {
            warn!("the Node was deleted; restart keelet to register it again");
        }
        if is_list {
            lists.send_replace(());
        }
    }
}

async fn tell_pods(
    sources: &Sources,
    mut node: watch::Receiver<Option<Node>>,
    mut own_ips: watch::Receiver<Vec<IpAddr>>,
    facts: watch::Sender<NodeFacts>,
) {
    let mut pressure = sources.pressure.clone();
    let mut is_shutting_down = sources.is_shutting_down.clone();
    let mut devices = sources.devices.clone();
    loop {
        tokio::select! {
            Ok(()) = node.changed() => {}
            Ok(()) = own_ips.changed() => {}
            Ok(()) = pressure.changed() => {}
            Ok(()) = is_shutting_down.changed() => {}
            Ok(()) = devices.changed() => {}
            else => return,
        }
        let next = facts_of(sources, &own_ips.borrow(), node.borrow().as_ref());
        if *facts.borrow() != next {
            facts.send_replace(next);
        }
    }
}

fn facts_of(sources: &Sources, own_ips: &[IpAddr], node: Option<&Node>) -> NodeFacts {
    let config = &sources.config;
    let pressure = *sources.pressure.borrow();
    let pressures =
        [(pressure.memory, "MemoryPressure"), (pressure.disk, "DiskPressure"), (pressure.pids, "PIDPressure")];
    let mut facts = NodeFacts {
        pressures: pressures.into_iter().filter_map(|(holds, name)| holds.then_some(name)).collect(),
        is_shutting_down: *sources.is_shutting_down.borrow(),
        name: config.node_name.clone(),
        labels: registration::labels(config),
        ips: own_ips.to_vec(),
        allocatable: sources.capacity.allocatable.clone(),
        ..NodeFacts::default()
    };
    if let Some(node) = node {
        facts.uid = Some(node.meta.uid.clone());
        facts.labels = node.meta.labels.clone();
        facts.taints = node.spec.taints.clone();
        let extended = node.status.capacity.iter().filter(|(name, _)| is_extended_resource(name));
        facts.allocatable.add(&Amounts::of(extended));
        if addresses::to_report(config, own_ips, &node.status.addresses).is_none() {
            facts.ips = ips_among(&node.status.addresses);
        }
    }
    // Unhealthy devices count too, so that a pod waits for its plugin instead of failing.
    facts.allocatable.0.extend(sources.devices.borrow().counts().into_iter().map(|(name, count)| (name, count.all)));
    facts
}

/// Some runtimes build their network configuration from the pod CIDRs.
async fn tell_runtime(sources: &Sources, mut node: watch::Receiver<Option<Node>>) {
    let mut told = String::new();
    let mut back_off = BackOff::for_api();
    loop {
        let assigned = node.borrow_and_update().as_ref().map(|node| node.spec.pod_cidrs.join(","));
        let cidrs = assigned.unwrap_or_else(|| sources.config.kubelet.pod_cidr.clone());
        if !cidrs.is_empty() && cidrs != told {
            if let Err(error) = sources.runtime.set_pod_cidr(&cidrs).await {
                warn!(cidrs, %error, "cannot give the runtime the pod CIDRs");
                back_off.wait().await;
                continue;
            }
            info!(cidrs, "gave the runtime the pod CIDRs");
            told = cidrs;
        }
        if node.changed().await.is_err() {
            return;
        }
    }
}
