//! The state machine of dynamic configuration: every transition of the stored records. It uses no clock and no API
//! server.

use std::io;

use keelet_config::Config;
use keelet_config::flags::Flags;

use super::checkpoint::Checkpoint;
use super::selection::{SelectedConfig, select};
use super::source::DesiredConfig;
use super::status::ConfigError;
use super::store::{Assignment, Records, Store, TrialState};

/// Owns the records on disk, and knows which configuration they select.
pub struct ConfigState {
    flags: Flags,
    store: Store,
    /// The configuration that this process runs on.
    pub active: SelectedConfig,
}

impl ConfigState {
    /// Selects the configuration. It rolls back a trial in which the last process crashed, and records a new one.
    pub fn boot(flags: Flags, mut store: Store, boot_id: &str) -> Result<Self, keelet_config::Error> {
        // A trial that a reboot or a power cut ended has another boot's ID, so it begins again and is not rolled back.
        let on_trial = TrialState::OnTrial { boot_id: boot_id.into() };
        let mut active = select(&flags, &store.records)?;
        if active.fallback.is_some() {
            if store.records.assigned.as_ref().is_some_and(|assigned| assigned.trial_state == on_trial) {
                store.roll_back("keelet crashed, hung or was killed during the trial".into());
            } else if let Err(error) = store.set_trial_state(on_trial) {
                store.roll_back(format!("its trial could not be recorded: {error}"));
            }
            active = select(&flags, &store.records)?;
        }
        Ok(Self { flags, store, active })
    }

    pub fn records(&self) -> &Records {
        &self.store.records
    }

    /// Validates what the cluster asks for, and makes it the assigned checkpoint.
    pub fn assign(&mut self, desired: &DesiredConfig) -> Result<(), ConfigError> {
        let outcome = match desired {
            DesiredConfig::Local => return self.return_to_local(),
            DesiredConfig::Found(checkpoint) if self.is_assigned(checkpoint) => return Ok(self.refresh(checkpoint)?),
            DesiredConfig::Found(checkpoint) => {
                checkpoint.load(&self.flags).map(|_| checkpoint).map_err(ConfigError::refused)
            }
            DesiredConfig::Unusable(_, error) => Err(error.clone()),
        };
        match outcome {
            Ok(valid) => {
                let assignment = Assignment { checkpoint: valid.clone(), trial_state: TrialState::Idle };
                Ok(self.store.set_assigned(Some(assignment))?)
            }
            Err(error) => self.clear_rollback_if_reassigned(desired).map_err(ConfigError::from).and(Err(error)),
        }
    }

    fn is_assigned(&self, checkpoint: &Checkpoint) -> bool {
        self.records().assigned.as_ref().is_some_and(|assigned| assigned.checkpoint.is_same(checkpoint))
    }

    /// Follows a change of metadata, so that the status names the ConfigMap's current version.
    /// It also ends a postponement, because a process that hears from the cluster has started successfully.
    fn refresh(&mut self, checkpoint: &Checkpoint) -> io::Result<()> {
        if self.records().last_known_good.as_ref().is_some_and(|last_known_good| last_known_good.is_same(checkpoint)) {
            self.store.set_last_known_good(Some(checkpoint.clone()))?;
        }
        let trial_state = self.records().assigned.as_ref().map(|assigned| assigned.trial_state.clone());
        let trial_state =
            trial_state.filter(|trial_state| *trial_state != TrialState::Postponed).unwrap_or(TrialState::Idle);
        self.store.set_assigned(Some(Assignment { checkpoint: checkpoint.clone(), trial_state }))
    }

    /// A checkpoint that was rolled back gets a new trial once anything else has been assigned, usable or not.
    fn clear_rollback_if_reassigned(&mut self, desired: &DesiredConfig) -> io::Result<()> {
        let Some(Assignment { checkpoint, trial_state: TrialState::RolledBack { .. } }) = &self.records().assigned
        else {
            return Ok(());
        };
        match desired {
            DesiredConfig::Unusable(source, _) if source.name == checkpoint.source.name => Ok(()),
            _ => self.store.set_assigned(None),
        }
    }

    fn return_to_local(&mut self) -> Result<(), ConfigError> {
        if self.active.checkpoint.is_some() {
            Config::load(&self.flags).map_err(ConfigError::refused)?;
        }
        // In this order, a crash in between leaves the last-known-good configuration.
        self.store.set_assigned(None)?;
        Ok(self.store.set_last_known_good(None)?)
    }

    /// Returns what a new process would run on, if that differs. Otherwise it refreshes the metadata of `active`.
    pub fn next_config(&mut self) -> Result<Option<SelectedConfig>, ConfigError> {
        let next = select(&self.flags, self.records()).map_err(ConfigError::refused)?;
        if !next.is_same(&self.active) {
            return Ok(Some(next));
        }
        self.active.checkpoint = next.checkpoint;
        self.active.error = next.error;
        Ok(None)
    }

    /// Whether this process runs on trial, and what it runs on is still assigned.
    pub fn is_on_trial(&self) -> bool {
        let is_running = |assigned: &Assignment| matches!(assigned.trial_state, TrialState::OnTrial { .. });
        self.active.fallback.is_some() && self.records().assigned.as_ref().is_some_and(is_running)
    }

    /// Makes the active checkpoint last-known-good.
    pub fn pass_trial(&mut self) -> io::Result<()> {
        self.store.set_last_known_good(self.active.checkpoint.clone())?;
        self.active.fallback = None;
        // If this fails, the record of the trial stays, which is harmless: a start ignores it for last-known-good.
        self.store.set_trial_state(TrialState::Idle).ok();
        Ok(())
    }

    /// Rolls back the active checkpoint, if it is on trial.
    pub fn fail_trial(&mut self, cause: String) {
        if self.is_on_trial() {
            self.store.roll_back(cause);
        }
    }

    /// Records that the agent could not start. If this process is the fallback of a rollback, the fault is the
    /// machine's, as it may be for a while after a reboot, so the trial is only postponed.
    pub fn fail_start(&mut self, cause: String) {
        if self.unannounced_rollback().is_some() {
            // If this fails, the rollback stands.
            self.store.set_trial_state(TrialState::Postponed).ok();
        }
        self.fail_trial(cause);
    }

    /// Prepares for an orderly stop, after which the next process begins the trial again.
    pub fn suspend_trial(&mut self) -> io::Result<()> {
        if self.is_on_trial() { self.store.set_trial_state(TrialState::Idle) } else { Ok(()) }
    }

    /// Returns the rollback for which no event has been recorded yet.
    pub fn unannounced_rollback(&self) -> Option<ConfigError> {
        match self.records().assigned.as_ref()? {
            Assignment { checkpoint, trial_state: TrialState::RolledBack { cause, is_announced: false } } => {
                Some(ConfigError::rolled_back(&checkpoint.source, cause))
            }
            _ => None,
        }
    }

    /// Records that the API server has the event of the rollback.
    pub fn mark_rollback_announced(&mut self) {
        if let Some(Assignment { trial_state: TrialState::RolledBack { cause, .. }, .. }) =
            self.records().assigned.clone()
        {
            // If this fails, the event comes twice.
            self.store.set_trial_state(TrialState::RolledBack { cause, is_announced: true }).ok();
        }
    }
}
