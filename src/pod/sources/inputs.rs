//! What the sources of pods use of the node.

use std::sync::Arc;

use keelet_config::Config;
use keelet_model::NodeFacts;
use tokio::sync::watch;

use crate::client::ApiClient;
use crate::client::events::EventRecorder;
use crate::runtime::Runtime;

/// The clients and the configuration that all sources share.
pub struct SourceInputs {
    pub config: Arc<Config>,
    pub api: ApiClient,
    /// It records events about the Node.
    pub events: EventRecorder,
    pub node: watch::Receiver<NodeFacts>,
    /// It is asked for the sandboxes of static pods that the kubelet has started.
    pub runtime: Runtime,
}
