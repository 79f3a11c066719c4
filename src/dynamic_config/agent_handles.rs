//! What the config controller uses of the running agent.

use keelet_model::Node;
use tokio::sync::watch;

use crate::client::ApiClient;
use crate::client::events::EventRecorder;
use crate::eviction::pressure::Pressure;
use crate::{pod, proxy, runtime};

/// The agent sends these once it has started. With them the controller reaches the cluster and evaluates a trial.
pub struct AgentHandles {
    pub api: ApiClient,
    pub events: EventRecorder,
    pub node: watch::Receiver<Option<Node>>,
    pub pressure: watch::Receiver<Pressure>,
    pub runtime: runtime::Runtime,
    pub trial_sandbox: pod::TrialSandbox,
    pub runtime_health: watch::Receiver<runtime::Health>,
    pub proxier_health: watch::Receiver<proxy::Health>,
}
