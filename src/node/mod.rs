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
use std::time::Duration;

use keelet_config::Config;
use keelet_host::machine::Machine;
use keelet_model::{NodeFacts, NodeStatus};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::timeout;

use self::context::NodeContext;
pub use self::informer::Informer;
use crate::client::ApiClient;
use crate::client::events::EventRecorder;
use crate::eviction::pressure::Pressure;
use crate::flow_control::RateLimiter;
use crate::resources::Capacity;
use crate::resources::devices::DeviceState;
use crate::runtime::Runtime;
use crate::volume::VolumesInUse;
use crate::{runtime, volume};

/// How long the first write of the status waits for the Node and the images. A runtime that hangs must not hold it up.
const FIRST_INPUTS_TIMEOUT: Duration = Duration::from_secs(1);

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
    pub informer: Informer,
    pub volumes: volume::NodeStatusLink,
}

/// Returns the facts, which need no API server, and the future that keeps them and the Node up to date.
pub async fn start(dependencies: Dependencies) -> (watch::Receiver<NodeFacts>, impl Future<Output = ()>) {
    let Dependencies { config, last_known_good, api, runtime, informer, volumes, .. } = dependencies;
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
    let node = informer.node();
    let (facts_sender, facts) = watch::channel(facts::compute(&context, &host_ips.borrow(), node.borrow().as_ref()));
    let run = async move {
        let config = &context.config;
        let sync_with_api = async {
            if context.api.is_standalone() {
                return;
            }
            let (image_sender, mut images) = watch::channel(json!([]));
            let on_synced =
                |sent: Option<&VolumesInUse>, stored: &NodeStatus| volumes.report_stored_status(sent, stored);
            let lease_seconds = config.kubelet.node_lease_duration_seconds;
            let report = async {
                release::settle(&context).await;
                // Without these two, the updater would read the Node again, clear its images, and write twice.
                let (found_at_start, _) = tokio::join!(
                    timeout(FIRST_INPUTS_TIMEOUT, informer.current()),
                    timeout(FIRST_INPUTS_TIMEOUT, images.changed()),
                );
                let inputs = status_updater::Inputs {
                    found_at_start: found_at_start.ok().flatten(),
                    node: node.clone(),
                    lists: informer.lists.subscribe(),
                    host_ips: host_ips.clone(),
                    images,
                };
                tokio::join!(
                    release::store(config.clone(), last_known_good),
                    status_updater::run(&context, inputs, on_synced),
                );
            };
            tokio::join!(
                report,
                images::poll(&runtime, config.kubelet.node_status_max_images, image_sender),
                lease::renew(&context.api, &config.node_name, lease_seconds, node.clone()),
            );
        };
        tokio::join!(
            sync_with_api,
            facts::publish(&context, node.clone(), host_ips.clone(), facts_sender),
            pod_cidr::sync(&runtime, config, node.clone()),
            oom_watcher::run(&context.events),
        );
    };
    (facts, run)
}
