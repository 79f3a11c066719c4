//! What the sources of pods use of the node.

use std::sync::Arc;

use keelet_config::Config;
use keelet_model::NodeFacts;
use tokio::sync::watch;

use crate::client::ApiClient;
use crate::client::events::EventRecorder;
use crate::runtime::Runtime;

pub struct SourceInputs {
    pub config: Arc<Config>,
    pub api: ApiClient,
    /// About the Node.
    pub events: EventRecorder,
    pub node: watch::Receiver<NodeFacts>,
    /// For the sandboxes of static pods that the kubelet has started.
    pub runtime: Runtime,
}
