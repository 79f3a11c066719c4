//! The state that the HTTP handlers share.

use std::sync::Arc;

use keelet_config::Config;

use crate::pod::PodStore;
use crate::runtime::Runtime;
use crate::stats::StatsProvider;

/// The parts of the agent that the handlers read from.
#[derive(Clone)]
pub struct ServerState {
    pub config: Arc<Config>,
    pub pods: PodStore,
    pub runtime: Runtime,
    pub stats: Arc<StatsProvider>,
}
