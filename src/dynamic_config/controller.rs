//! The task around the [`Keeper`]. It runs on the main thread, which may wait for the disk, and not on a worker.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use keelet_config::flags::Flags;
use keelet_config::{Config, Options};
use keelet_host::machine;
use keelet_model::Node;
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{info, warn};

use super::bootstrap::Choice;
use super::keeper::Keeper;
use super::metrics::Metrics;
use super::source::Wanted;
use super::status::{Problem, Status};
use super::store::{Directory, Records, Store};
use super::trial::{Evidence, Trial, Verdict};
use super::{fitness, source, status, trial};
use crate::client::ApiClient;
use crate::client::events::EventRecorder;
use crate::eviction::pressure::Pressure;
use crate::flow_control::RateLimiter;
use crate::{pod, proxy, runtime, supervisor};

const TRIAL_DURATION: Duration = Duration::from_secs(600);
const EVENT_PATIENCE: Duration = Duration::from_secs(10);
/// Changes that come together, as of a label and its ConfigMap, share one restart.
const SETTLE: Duration = Duration::from_millis(500);
/// A problem may end without a word, as when the disk has room again.
const RETRY_PERIOD: Duration = Duration::from_secs(30);

/// What the controller needs of the agent, once that runs.
pub struct Links {
    pub api: ApiClient,
    pub events: EventRecorder,
    pub node: watch::Receiver<Option<Node>>,
    pub pressure: watch::Receiver<Pressure>,
    pub runtime: crate::runtime::Runtime,
    pub trial_sandbox: pod::TrialSandbox,
    pub runtime_health: watch::Receiver<runtime::Health>,
    pub proxier_health: watch::Receiver<proxy::Health>,
}

pub struct Controller {
    /// What this process runs on.
    pub config: Arc<Config>,
    /// The fallback during a trial, and `config` otherwise.
    pub last_known_good: watch::Sender<Arc<Config>>,
    /// `None` without `--dynamic-config-dir`.
    keeper: Option<Keeper>,
    has_started: bool,
}

impl Controller {
    pub async fn bootstrap(flags: Flags) -> Result<Self, keelet_config::Error> {
        let Some(dir) = Options::of(&flags)?.dynamic_config_dir else {
            let config = Arc::new(Config::load(&flags)?);
            return Ok(Self {
                last_known_good: watch::Sender::new(config.clone()),
                config,
                keeper: None,
                has_started: false,
            });
        };
        let unusable = |error| keelet_config::Error::new("--dynamic-config-dir", error);
        let disk = Directory::open(&dir).and_then(Directory::lock).map_err(unusable)?;
        let mut store = Store::new(Records::read(&dir), disk);
        store.records.unfit = fitness::of_last_known_good(&flags, &store.records).await;
        let keeper = Keeper::boot(flags, store, &machine::boot_id().map_err(unusable)?)?;
        let Choice { config, fallback, .. } = keeper.active.clone();
        Ok(Self {
            last_known_good: watch::Sender::new(fallback.unwrap_or_else(|| config.clone())),
            config,
            keeper: Some(keeper),
            has_started: false,
        })
    }

    pub fn origin(&self) -> String {
        self.keeper.as_ref().map_or_else(|| super::checkpoint::title(None), |keeper| keeper.active.title())
    }

    /// Says which configuration was chosen and why. Logging cannot start before the choice.
    pub fn log_choice(&self) {
        let warnings = match &self.keeper {
            Some(keeper) => {
                info!(on_trial = keeper.is_on_trial(), "using {}", keeper.active.title());
                keeper.active.warnings(keeper.records())
            }
            None => self.config.warnings.clone(),
        };
        warnings.iter().for_each(|warning| warn!("{warning}"));
    }

    /// Returns when the process has to make way for one on another configuration.
    pub async fn run(&mut self, mut running: oneshot::Receiver<Links>) {
        let fallback = self.keeper.as_ref().and_then(|keeper| keeper.active.fallback.clone());
        let mut links = tokio::select! {
            Ok(links) = &mut running => links,
            Some(cause) = OptionFuture::from(fallback.map(trial::start_is_overdue)) => return self.blame(cause),
            else => return pending().await,
        };
        self.has_started = true;
        // No configuration can slow the requests that would replace it.
        links.api = links.api.throttled_by(RateLimiter::new(0, 0));
        let Some(keeper) = &mut self.keeper else {
            status::retract(&links.api, &mut links.node).await;
            return pending().await;
        };
        let next = steer(keeper, &self.last_known_good, &mut links).await;
        let message = format!("Restarting to use {}", next.title());
        if !links.events.awaited("Normal", "KubeletConfigChanged", message, EVENT_PATIENCE).await {
            warn!("the API server did not take the event KubeletConfigChanged; restarting without it");
        }
    }

    /// The agent could not go on. That ends a trial, if there is one.
    pub fn blame(&mut self, cause: String) {
        match &mut self.keeper {
            Some(keeper) if self.has_started => keeper.fail_trial(cause),
            Some(keeper) => keeper.fail_start(cause),
            None => {}
        }
    }

    /// The process ends in order, which must not look like a crash.
    pub fn stop(&mut self) {
        if let Some(Err(error)) = self.keeper.as_mut().map(Keeper::suspend_trial) {
            warn!(%error, "the next start will take this stop for a crash, and roll the configuration back");
        }
    }
}

/// Follows the cluster and the trial until another configuration is due, and returns that.
async fn steer(keeper: &mut Keeper, last_known_good: &watch::Sender<Arc<Config>>, links: &mut Links) -> Choice {
    let duration = keeper.active.config.options.config_trial_duration.map_or(TRIAL_DURATION, |given| given.0);
    let mut trial = Trial::new(duration);
    let metrics = Metrics::register();
    let published = watch::Sender::new(None);
    let mut source = source::follow(links.api.clone(), links.node.clone());
    supervisor::spawn("config status", status::publish(links.api.clone(), links.node.clone(), published.subscribe()));
    let (outcome, mut sandbox) = watch::channel(None);
    let mut late_starts = links.runtime.late_starts();
    let timeout = |config: &Config| config.kubelet.runtime_request_timeout;
    let is_impatient = timeout(&keeper.active.config) < timeout(&last_known_good.borrow());
    if let Some(fallback) = keeper.active.fallback.clone() {
        let trial_sandbox = links.trial_sandbox.clone();
        let active = keeper.active.config.clone();
        supervisor::spawn_isolated("trial sandbox", async move {
            outcome.send_replace(Some(trial::start_a_sandbox(&trial_sandbox, &active, &fallback).await))
        });
    }
    loop {
        let wanted = source.borrow_and_update().clone();
        if wanted.is_some() {
            announce_rollback(keeper, &links.events).await;
        }
        let mut problem = wanted.as_ref().and_then(|wanted| keeper.assign(wanted).err());
        let mut deadline = None;
        if keeper.is_on_trial() {
            let evidence = Evidence {
                is_ready: links.is_ready(&keeper.active.config),
                pressure: *links.pressure.borrow_and_update(),
                sandbox: sandbox.borrow_and_update().clone(),
                late_starts: if is_impatient { *late_starts.borrow_and_update() } else { 0 },
            };
            match trial.judge(evidence, Instant::now()) {
                Verdict::Open(end) => deadline = end,
                Verdict::Failed(cause) => keeper.fail_trial(cause),
                Verdict::Passed => problem = promote(keeper, last_known_good).err().or(problem),
            }
        }
        match keeper.successor() {
            Ok(Some(next)) => return next,
            outcome => problem = problem.or(outcome.err()).or_else(|| keeper.active.problem.clone()),
        }

        let retry = problem.as_ref().map(|_| Instant::now() + RETRY_PERIOD);
        let status = status_of(keeper, wanted.as_ref(), problem);
        metrics.show(&status);
        if wanted.is_some() && published.borrow().as_ref() != Some(&status) {
            status
                .problem
                .iter()
                .for_each(|problem| warn!("staying on {}: {}", keeper.active.title(), problem.message));
            published.send_replace(Some(status));
        }
        let is_on_trial = keeper.is_on_trial();
        tokio::select! {
            Ok(()) = source.changed() => sleep(SETTLE).await,
            Ok(()) = sandbox.changed(), if is_on_trial => {}
            Ok(()) = late_starts.changed(), if is_on_trial && is_impatient => {}
            Ok(()) = links.pressure.changed(), if is_on_trial => {}
            Ok(()) = links.runtime_health.changed(), if is_on_trial => {}
            Ok(()) = links.proxier_health.changed(), if is_on_trial && tunes_proxier(&keeper.active.config) => {}
            Some(()) = OptionFuture::from(deadline.into_iter().chain(retry).min().map(sleep_until)) => {}
            else => return pending().await,
        }
    }
}

impl Links {
    /// The proxier counts only for a configuration that could be why it writes no rules.
    fn is_ready(&mut self, config: &Config) -> bool {
        let routes = self.proxier_health.borrow_and_update().takes_traffic(Instant::now()) || !tunes_proxier(config);
        let health = self.runtime_health.borrow_and_update();
        routes && health.runtime_problem.is_none() && health.network_problem.is_none()
    }
}

fn tunes_proxier(config: &Config) -> bool {
    !config.proxy_overlay.is_null()
}

fn promote(keeper: &mut Keeper, last_known_good: &watch::Sender<Arc<Config>>) -> Result<(), Problem> {
    keeper.pass_trial()?;
    info!("{} has passed its trial, and is last-known-good", keeper.active.title());
    last_known_good.send_replace(keeper.active.config.clone());
    Ok(())
}

/// It is the process after a rollback that tells of it, because the one before may have had no chance.
async fn announce_rollback(keeper: &mut Keeper, events: &EventRecorder) {
    if let Some(Problem { message, .. }) = keeper.unannounced_rollback()
        && events.awaited("Warning", "KubeletConfigRolledBack", message, EVENT_PATIENCE).await
    {
        keeper.note_announcement();
    }
}

fn status_of(keeper: &Keeper, wanted: Option<&Wanted>, problem: Option<Problem>) -> Status {
    let Records { assigned, last_known_good, .. } = keeper.records();
    let stored = assigned.as_ref().map(|assigned| &assigned.checkpoint.source);
    Status {
        assigned: wanted.map_or(stored, Wanted::reference).cloned(),
        active: keeper.active.checkpoint.as_ref().map(|active| active.source.clone()),
        last_known_good: last_known_good.as_ref().map(|good| good.source.clone()),
        is_on_trial: keeper.is_on_trial(),
        problem,
    }
}
