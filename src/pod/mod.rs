//! Pods, from their sources to their status.
//!
//! [`sources`] send pods to the [`manager`], which admits them and gives each a [`worker`]. The worker observes the
//! runtime, plans, acts, and publishes a [`status`], which [`report`] takes to the API server.

mod admission;
pub mod kubelet_checkpoints;
mod manager;
pub mod metrics;
mod mirror;
mod probe;
mod rehearsal;
mod relist;
mod report;
mod sources;
mod spec;
mod status;
mod store;
mod worker;

use std::sync::Arc;
use std::time::Duration;

use keelet_config::Config;
use keelet_host::machine::Machine;
use keelet_model::NodeFacts;
use tokio::sync::{Semaphore, watch};

pub use self::admission::lasting_objection;
pub use self::manager::run;
pub use self::rehearsal::rehearse;
pub use self::sources::read_once as read_static_pods;
pub use self::spec::UserIds;
pub use self::spec::sandbox::log_dir;
pub use self::store::{PodEndpoint, PodSnapshot, PodStore, Process};
pub use self::worker::Stage;
use crate::client::ApiClient;
use crate::client::events::EventRecorder;
use crate::client::objects::ObjectCache;
use crate::client::services::Services;
use crate::flow_control::Queue;
use crate::images::Images;
use crate::resources::devices::DeviceManager;
use crate::resources::{CgroupManager, CpuManager, ResourceCalculator};
use crate::runtime;
use crate::runtime::Runtime;
use crate::volume::Volumes;

/// The parts of the node that all pods use.
pub struct Shared {
    pub config: Arc<Config>,
    pub machine: Arc<Machine>,
    pub node: watch::Receiver<NodeFacts>,
    pub api: ApiClient,
    /// About the Node.
    pub events: EventRecorder,
    pub objects: ObjectCache,
    pub services: Services,
    pub runtime: Runtime,
    pub runtime_health: watch::Receiver<runtime::Health>,
    pub images: Images,
    pub volumes: Arc<Volumes>,
    pub cgroups: Arc<CgroupManager>,
    pub cpus: Arc<CpuManager>,
    pub devices: Arc<DeviceManager>,
    pub resource_calculator: ResourceCalculator,
    pub user_ids: UserIds,
    pub new_sandboxes: Queue,
    /// A deleted pod's object goes before its containers and files only while it holds one of these.
    pub late_wipes: Semaphore,
}

/// Enough that a rollout waits for no wipe, and so few that a drained node is a clean one.
pub const LATE_WIPES: usize = 4;

/// The runtime gets through a burst sooner if it makes a few sandboxes at a time.
/// A pod network that is slow to answer still gets three for each CPU and second, about as many as a CPU can start.
pub fn sandbox_queue(machine: &Machine) -> Queue {
    Queue::new(3 * usize::try_from(machine.cpus).unwrap_or(1), Duration::from_secs(1))
}

/// Why the node ends a pod, or never starts it.
#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    pub reason: String,
    pub message: String,
    /// Set if the pod is not to blame. Jobs read it from the condition `DisruptionTarget`.
    pub disruption: Option<String>,
    /// A grace period that is shorter than the pod's own.
    pub grace: Option<Duration>,
    /// Whether its containers and logs go at once, and not only with its object.
    pub discards: bool,
}

impl Failure {
    pub fn new(reason: impl Into<String>, message: impl Into<String>) -> Self {
        Self { reason: reason.into(), message: message.into(), disruption: None, grace: None, discards: false }
    }
}

/// Why a container is not starting. The reason goes into its status.
#[derive(Clone, Debug, PartialEq)]
struct WaitingReason {
    reason: &'static str,
    message: String,
}

impl WaitingReason {
    fn new(reason: &'static str, message: impl ToString) -> Self {
        Self { reason, message: message.to_string() }
    }
}

impl From<crate::images::Unavailable> for WaitingReason {
    fn from(error: crate::images::Unavailable) -> Self {
        Self { reason: error.reason, message: error.message }
    }
}
