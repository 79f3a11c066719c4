//! Pods, from their sources to their status.
//!
//! [`sources`] send pods to the [`manager`], which admits them and gives each a [`worker`]. The worker observes the
//! runtime, plans, acts, and publishes a [`status`], which [`status_manager`] takes to the API server. The rest of
//! keelet sees pods through the [`store`].

mod admission;
mod desired_state;
mod failure;
pub mod kubelet_checkpoints;
mod manager;
mod metrics;
mod mirror;
#[cfg(test)]
mod model_test;
mod observed_state;
mod probe;
mod relist;
mod restart_policy;
mod sources;
mod spec;
mod status;
mod status_manager;
mod store;
mod trial_sandbox;
mod waiting_reason;
mod worker;
mod worker_view;

pub use self::admission::permanent_rejection;
pub use self::failure::Failure;
pub use self::manager::ManagerTask;
pub use self::probe::metrics::probe_registry;
pub use self::sources::read_once as read_static_pods;
pub use self::spec::sandbox::log_dir;
pub use self::spec::{ConfigGenerator, UserNamespaceManager};
pub use self::store::{PodEndpoint, PodSnapshot, PodStore};
pub use self::trial_sandbox::TrialSandbox;
use self::waiting_reason::WaitingReason;
pub use self::worker::{PodRuntime, WorkerFactory};
pub use self::worker_view::{RunningContainer, Stage};
