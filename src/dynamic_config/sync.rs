//! The controller's loop while the agent runs. It applies what the cluster asks for, evaluates the trial, and
//! publishes the status.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use keelet_config::Config;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::info;

use super::agent_handles::AgentHandles;
use super::metrics::Metrics;
use super::selection::SelectedConfig;
use super::source::DesiredConfig;
use super::state::ConfigState;
use super::status::{ConfigError, Status};
use super::store::Records;
use super::trial::{Observation, SandboxTest, Trial, TrialOutcome};
use super::{source, status, trial};
use crate::client::events::EventRecorder;
use crate::problems::Problem;
use crate::supervisor;

const DEFAULT_TRIAL_DURATION: Duration = Duration::from_secs(600);
/// How long to wait for the API server to accept an event.
pub const EVENT_TIMEOUT: Duration = Duration::from_secs(10);
/// Changes that come within this time, such as those of a label and of its ConfigMap, share one restart.
const DEBOUNCE: Duration = Duration::from_millis(500);
/// An error can end without any notification, as when the disk has room again, so it is retried.
const RETRY_PERIOD: Duration = Duration::from_secs(30);

/// Follows the cluster and the trial until another configuration is due, and returns that.
pub async fn run_until_restart(
    state: &mut ConfigState,
    last_known_good: &watch::Sender<Arc<Config>>,
    agent: &mut AgentHandles,
) -> SelectedConfig {
    let duration = state.active.config.options.config_trial_duration.map_or(DEFAULT_TRIAL_DURATION, |given| given.0);
    let mut trial = Trial::new(duration);
    let metrics = Metrics::register();
    let published = watch::Sender::new(None);
    let mut source = source::start(agent.api.clone(), agent.node.clone());
    supervisor::spawn("config status", status::publish(agent.api.clone(), agent.node.clone(), published.subscribe()));
    let (sandbox_sender, mut sandbox) = watch::channel(SandboxTest::Pending);
    let mut timed_out_starts = agent.runtime.timed_out_starts();
    let timeout = |config: &Config| config.kubelet.runtime_request_timeout;
    // Starts that time out count against a trial only if it has shortened the timeout.
    let has_shorter_timeout = timeout(&state.active.config) < timeout(&last_known_good.borrow());
    if let Some(fallback) = state.active.fallback.clone() {
        let trial_sandbox = agent.trial_sandbox.clone();
        let active = state.active.config.clone();
        supervisor::spawn_isolated("trial sandbox", async move {
            sandbox_sender.send_replace(trial::test_sandbox(&trial_sandbox, &active, &fallback).await)
        });
    }
    loop {
        let desired = source.borrow_and_update().clone();
        if desired.is_some() {
            announce_rollback(state, &agent.events).await;
        }
        let mut error = desired.as_ref().and_then(|desired| state.assign(desired).err());
        let mut deadline = None;
        if state.is_on_trial() {
            let observation = Observation {
                is_ready: is_node_ready(agent, &state.active.config),
                pressure: *agent.pressure.borrow_and_update(),
                sandbox: sandbox.borrow_and_update().clone(),
                timed_out_starts: if has_shorter_timeout { *timed_out_starts.borrow_and_update() } else { 0 },
            };
            match trial.evaluate(observation, Instant::now()) {
                TrialOutcome::InProgress(end) => deadline = end,
                TrialOutcome::Failed(cause) => state.fail_trial(cause),
                TrialOutcome::Passed => error = promote(state, last_known_good).err().or(error),
            }
        }
        match state.next_config() {
            Ok(Some(next)) => return next,
            outcome => error = error.or(outcome.err()).or_else(|| state.active.error.clone()),
        }

        let retry = error.as_ref().map(|_| Instant::now() + RETRY_PERIOD);
        let status = status_of(state, desired.as_ref(), error);
        metrics.update(&status);
        if desired.is_some() && published.borrow().as_ref() != Some(&status) {
            let cause = status
                .error
                .as_ref()
                .map(|error| format!("staying on {}: {}", state.active.display_name(), error.message));
            Problem::ConfigNotUsed.set("", cause);
            published.send_replace(Some(status));
        }
        let is_on_trial = state.is_on_trial();
        tokio::select! {
            Ok(()) = source.changed() => sleep(DEBOUNCE).await,
            Ok(()) = sandbox.changed(), if is_on_trial => {}
            Ok(()) = timed_out_starts.changed(), if is_on_trial && has_shorter_timeout => {}
            Ok(()) = agent.pressure.changed(), if is_on_trial => {}
            Ok(()) = agent.runtime_health.changed(), if is_on_trial => {}
            Ok(()) = agent.proxier_health.changed(), if is_on_trial && configures_proxier(&state.active.config) => {}
            Some(()) = OptionFuture::from(deadline.into_iter().chain(retry).min().map(sleep_until)) => {}
            else => return pending().await,
        }
    }
}

/// The proxier's health counts only if `config` changes its settings, and so could be why it writes no rules.
fn is_node_ready(agent: &mut AgentHandles, config: &Config) -> bool {
    let is_proxier_ready =
        agent.proxier_health.borrow_and_update().is_ready_for_traffic(Instant::now()) || !configures_proxier(config);
    let health = agent.runtime_health.borrow_and_update();
    is_proxier_ready && health.runtime_problem.is_none() && health.network_problem.is_none()
}

fn configures_proxier(config: &Config) -> bool {
    !config.proxy_overlay.is_null()
}

/// Makes the active configuration last-known-good, first on disk and then for the rest of the agent.
fn promote(state: &mut ConfigState, last_known_good: &watch::Sender<Arc<Config>>) -> Result<(), ConfigError> {
    state.pass_trial()?;
    info!("{} has passed its trial, and is last-known-good", state.active.display_name());
    last_known_good.send_replace(state.active.config.clone());
    Ok(())
}

/// Records the event of a rollback. The process after the rollback does that, because the one before may have crashed.
async fn announce_rollback(state: &mut ConfigState, events: &EventRecorder) {
    if let Some(ConfigError { message, .. }) = state.unannounced_rollback()
        && events.send_now("Warning", "KubeletConfigRolledBack", message, EVENT_TIMEOUT).await
    {
        state.mark_rollback_announced();
    }
}

fn status_of(state: &ConfigState, desired: Option<&DesiredConfig>, error: Option<ConfigError>) -> Status {
    let Records { assigned, last_known_good, .. } = state.records();
    let stored = assigned.as_ref().map(|assigned| &assigned.checkpoint.source);
    Status {
        assigned: desired.map_or(stored, DesiredConfig::reference).cloned(),
        active: state.active.checkpoint.as_ref().map(|active| active.source.clone()),
        last_known_good: last_known_good.as_ref().map(|checkpoint| checkpoint.source.clone()),
        is_on_trial: state.is_on_trial(),
        warnings: state.active.config.overlay_warnings.clone(),
        error,
    }
}
