//! The config controller, as the daemon drives it from start to stop.
//!
//! It runs on the main thread and not on a worker thread, so it may block on the disk.

use std::future::pending;
use std::sync::Arc;

use futures::future::OptionFuture;
use keelet_config::flags::Flags;
use keelet_config::{Config, Options};
use keelet_host::machine;
use keelet_host::machine::Machine;
use tokio::sync::{oneshot, watch};
use tracing::{info, warn};

use super::agent_handles::AgentHandles;
use super::selection::SelectedConfig;
use super::state::ConfigState;
use super::store::{Directory, Records, Store};
use super::sync::EVENT_TIMEOUT;
use super::{checkpoint, preflight, status, sync, trial};
use crate::flow_control::RateLimiter;

/// Chooses the configuration at the start, and says when the process has to restart on another.
pub struct Controller {
    /// The configuration that this process runs on.
    pub config: Arc<Config>,
    /// Holds the fallback during a trial, and `config` otherwise.
    pub last_known_good: watch::Sender<Arc<Config>>,
    /// This is `None` without `--dynamic-config-dir`.
    state: Option<ConfigState>,
    has_started: bool,
}

impl Controller {
    /// Selects the configuration, from the disk alone. `check` tells whether the agent could start on one.
    pub async fn bootstrap(
        flags: Flags,
        check: impl AsyncFn(&Config, &Machine) -> anyhow::Result<()>,
    ) -> Result<Self, keelet_config::Error> {
        let Some(dir) = Options::of(&flags)?.dynamic_config_dir else {
            let config = Arc::new(Config::load(&flags)?);
            return Ok(Self {
                last_known_good: watch::Sender::new(config.clone()),
                config,
                state: None,
                has_started: false,
            });
        };
        let unusable = |error| keelet_config::Error::new("--dynamic-config-dir", error);
        let disk = Directory::open(&dir).and_then(Directory::lock).map_err(unusable)?;
        let mut store = Store::new(Records::read(&dir), disk);
        store.records.failed_preflight = preflight::check_last_known_good(&flags, &store.records, check).await;
        let state = ConfigState::boot(flags, store, &machine::boot_id().map_err(unusable)?)?;
        let SelectedConfig { config, fallback, .. } = state.active.clone();
        Ok(Self {
            last_known_good: watch::Sender::new(fallback.unwrap_or_else(|| config.clone())),
            config,
            state: Some(state),
            has_started: false,
        })
    }

    /// Names where `config` came from.
    pub fn origin(&self) -> String {
        self.state.as_ref().map_or_else(|| checkpoint::display_name(None), |state| state.active.display_name())
    }

    /// Logs which configuration was selected, and why. It is a step of its own, because the selection sets up logging.
    pub fn log_selection(&self) {
        let warnings = match &self.state {
            Some(state) => {
                info!(on_trial = state.is_on_trial(), "using {}", state.active.display_name());
                state.active.warnings(state.records())
            }
            None => self.config.warnings.clone(),
        };
        warnings.iter().for_each(|warning| warn!("{warning}"));
    }

    /// Returns when the process has to restart on another configuration. `started` fires once the agent has started.
    pub async fn run(&mut self, mut started: oneshot::Receiver<AgentHandles>) {
        let fallback = self.state.as_ref().and_then(|state| state.active.fallback.clone());
        let start_timeout = OptionFuture::from(fallback.map(trial::start_is_overdue));
        let mut agent = tokio::select! {
            Ok(agent) = &mut started => agent,
            Some(cause) = start_timeout => return self.record_failure(cause),
            else => return pending().await,
        };
        self.has_started = true;
        // The controller ignores kubeAPIQPS, so that a bad value cannot slow the requests that would replace it.
        agent.api = agent.api.with_rate_limiter(RateLimiter::new(0, 0));
        let Some(state) = &mut self.state else {
            status::remove(&agent.api, &mut agent.node).await;
            return pending().await;
        };
        let next = sync::run_until_restart(state, &self.last_known_good, &mut agent).await;
        let message = format!("Restarting to use {}", next.display_name());
        if !agent.events.send_now("Normal", "KubeletConfigChanged", message, EVENT_TIMEOUT).await {
            warn!("the API server did not take the event KubeletConfigChanged; restarting without it");
        }
    }

    /// Records that the agent has failed. That ends a trial, if there is one.
    pub fn record_failure(&mut self, cause: String) {
        match &mut self.state {
            Some(state) if self.has_started => state.fail_trial(cause),
            Some(state) => state.fail_start(cause),
            None => {}
        }
    }

    /// Records an orderly stop, so that the next process does not take it for a crash.
    pub fn stop(&mut self) {
        if let Some(Err(error)) = self.state.as_mut().map(ConfigState::suspend_trial) {
            warn!(%error, "the next start will take this stop for a crash, and roll the configuration back");
        }
    }
}
