//! The Node object and its Lease.
//!
//! The [`informer`] watches the Node, and [`facts`] derives from it what pods need to know. The [`status_updater`]
//! registers the Node and writes its [`status`]. [`lease`] sends the heartbeat.

mod addresses;
mod context;
mod declared_features;
mod facts;
mod images;
mod informer;
mod lease;
mod oom_watcher;
mod pod_cidr;
mod registration;
mod release;
mod startup_metrics;
mod status;
mod status_updater;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use keelet_config::Config;
use keelet_host::machine::Machine;
use keelet_model::{Node, NodeFacts, NodeStatus};
use serde_json::json;
use tokio::sync::watch;

use self::context::NodeContext;
use crate::client::ApiClient;
use crate::client::events::EventRecorder;
use crate::eviction::pressure::Pressure;
use crate::flow_control::RateLimiter;
use crate::resources::Capacity;
use crate::resources::devices::DeviceState;
use crate::runtime::Runtime;
use crate::volume::VolumesInUse;
use crate::{runtime, volume};

/// What the bootstrap hands to this folder.
pub struct Dependencies {
    pub config: Arc<Config>,
    pub last_known_good: watch::Receiver<Arc<Config>>,
    pub machine: Arc<Machine>,
    pub is_cgroup_v2: bool,
    pub capacity: Capacity,
    pub api: ApiClient,
    pub events: EventRecorder,
    pub runtime: Runtime,
    pub runtime_health: watch::Receiver<runtime::Health>,
    pub pressure: watch::Receiver<Pressure>,
    pub is_shutting_down: watch::Receiver<bool>,
    pub devices: watch::Receiver<DeviceState>,
    /// The informer publishes the Node here.
    pub node: watch::Sender<Option<Node>>,
    pub volumes: volume::NodeStatusLink,
}

/// Returns the facts, which need no API server, and the future that keeps them and the Node up to date.
pub async fn start(dependencies: Dependencies) -> (watch::Receiver<NodeFacts>, impl Future<Output = ()>) {
    let Dependencies { config, last_known_good, api, runtime, node, volumes, .. } = dependencies;
    // The Node's requests have a rate limit of their own, so that heartbeats never queue behind pods.
    let api = api.with_rate_limiter(RateLimiter::new(config.kubelet.kube_api_qps, config.kubelet.kube_api_burst));
    let context = NodeContext {
        config,
        api,
        machine: dependencies.machine,
        is_cgroup_v2: dependencies.is_cgroup_v2,
        capacity: dependencies.capacity,
        events: dependencies.events,
        runtime_health: dependencies.runtime_health,
        pressure: dependencies.pressure,
        is_shutting_down: dependencies.is_shutting_down,
        devices: dependencies.devices,
        volumes_in_use: volumes.in_use.clone(),
    };
    let host_ips = addresses::monitor(context.config.clone()).await;
    let (facts_sender, facts) = watch::channel(facts::compute(&context, &host_ips.borrow(), None));
    let run = async move {
        let config = &context.config;
        let sync_with_api = async {
            if context.api.is_standalone() {
                return;
            }
            let lists = watch::Sender::new(());
            let (image_sender, images) = watch::channel(json!([]));
            let inputs = status_updater::Inputs {
                node: node.subscribe(),
                lists: lists.subscribe(),
                host_ips: host_ips.clone(),
                images,
            };
            let on_synced =
                |sent: Option<&VolumesInUse>, stored: &NodeStatus| volumes.report_stored_status(sent, stored);
            let lease_seconds = config.kubelet.node_lease_duration_seconds;
            let report = async {
                release::settle(&context).await;
                tokio::join!(
                    release::store(config.clone(), last_known_good),
                    status_updater::run(&context, inputs, on_synced),
                );
            };
            tokio::join!(
                informer::run(&context, &node, lists),
                report,
                images::poll(&runtime, config.kubelet.node_status_max_images, image_sender),
                lease::renew(&context.api, &config.node_name, lease_seconds, node.subscribe()),
            );
        };
        tokio::join!(
            sync_with_api,
            facts::publish(&context, node.subscribe(), host_ips.clone(), facts_sender),
            pod_cidr::sync(&runtime, config, node.subscribe()),
            oom_watcher::run(&context.events),
        );
    };
    (facts, run)
}
