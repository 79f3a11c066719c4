//! The state of the agent that the reports are made from.

use std::sync::{Arc, OnceLock};

use keelet_config::Config;
use tokio::sync::watch;

use crate::client::ApiClient;
use crate::client::events::EventRecorder;
use crate::pod::PodStore;
use crate::{proxy, runtime};

/// Read-only handles to the parts of the agent. It exists before the runtime answers, so it can explain that wait.
pub struct Explainer {
    pub config: Arc<Config>,
    /// Names where `config` came from: the local files or a ConfigMap.
    pub origin: String,
    pub last_known_good: watch::Receiver<Arc<Config>>,
    pub api: ApiClient,
    /// The recorder of the Node's events, which also holds the node's timeline.
    pub events: EventRecorder,
    pub pods: PodStore,
    pub proxier: proxy::QueryHandle,
    pub proxier_health: watch::Receiver<proxy::Health>,
    /// This is set once the runtime has answered.
    pub runtime_health: OnceLock<watch::Receiver<runtime::Health>>,
}
