//! Selects the configuration that a process starts on, from the stored records. It needs no API server.

use std::sync::Arc;

use keelet_config::flags::Flags;
use keelet_config::{Config, Error, Options};

use super::checkpoint::{Checkpoint, display_name};
use super::status::ConfigError;
use super::store::{Assignment, FailedPreflight, Records, TrialState};

/// A configuration to run on, and how it came to be selected.
#[derive(Clone)]
pub struct SelectedConfig {
    pub config: Arc<Config>,
    /// This is `None` for the local configuration.
    pub checkpoint: Option<Checkpoint>,
    /// While the selection is on trial, this is the configuration that a rollback would return to.
    pub fallback: Option<Arc<Config>>,
    /// Why the assigned configuration was not selected.
    pub error: Option<ConfigError>,
}

/// Selects the first that is usable of the assigned checkpoint, last-known-good, and the local configuration.
pub fn select(flags: &Flags, records: &Records) -> Result<SelectedConfig, Error> {
    let mut selected =
        SelectedConfig { config: Config::load(flags)?.into(), checkpoint: None, fallback: None, error: None };
    let load = |checkpoint: &Checkpoint| match &records.failed_preflight {
        Some(FailedPreflight { checkpoint: failed, cause }) if failed.is_same(checkpoint) => {
            Err(Error::new(&checkpoint.source, format!("keelet can no longer start on it: {cause}")))
        }
        _ => checkpoint.load(flags),
    };
    if let Some(last_known_good) = &records.last_known_good {
        match load(last_known_good) {
            Ok(config) => {
                selected.config = config.into();
                selected.checkpoint = Some(last_known_good.clone());
            }
            Err(error) => selected.error = Some(ConfigError::refused(error)),
        }
    }
    let Some(Assignment { checkpoint, trial_state }) = &records.assigned else { return Ok(selected) };
    match trial_state {
        TrialState::RolledBack { cause, .. } => {
            return Ok(SelectedConfig { error: Some(ConfigError::rolled_back(&checkpoint.source, cause)), ..selected });
        }
        TrialState::Postponed => return Ok(selected),
        TrialState::Idle | TrialState::OnTrial { .. } => {}
    }
    let is_last_known_good =
        selected.checkpoint.as_ref().is_some_and(|last_known_good| last_known_good.is_same(checkpoint));
    Ok(match load(checkpoint) {
        Ok(config) => {
            let fallback = (!is_last_known_good).then_some(selected.config);
            SelectedConfig { config: config.into(), checkpoint: Some(checkpoint.clone()), fallback, error: None }
        }
        Err(error) => SelectedConfig { error: Some(ConfigError::refused(error)), ..selected },
    })
}

impl SelectedConfig {
    /// Names the configuration in events and logs.
    pub fn display_name(&self) -> String {
        display_name(self.checkpoint.as_ref())
    }

    /// Whether both are the local configuration, or the same checkpoint.
    pub fn is_same(&self, other: &Self) -> bool {
        match (&self.checkpoint, &other.checkpoint) {
            (Some(own), Some(other)) => own.is_same(other),
            (own, other) => own == other,
        }
    }

    /// Lists the configuration's own warnings, the damaged records, and why the assigned one is not in use.
    pub fn warnings(&self, records: &Records) -> Vec<String> {
        let damaged = records.damaged.iter().map(|(path, error)| format!("cannot use {}: {error}", path.display()));
        let error = self.error.as_ref().map(|error| format!("using {}: {}", self.display_name(), error.message));
        self.config.warnings.iter().cloned().chain(damaged).chain(error).collect()
    }
}

/// Returns the configuration that the daemon runs on or would, with its warnings. It changes nothing on disk.
pub fn preview(flags: &Flags) -> Result<(Arc<Config>, Vec<String>), Error> {
    let options = Options::of(flags)?;
    let records = options.dynamic_config_dir.as_deref().map(Records::read).unwrap_or_default();
    let selected =
        select(flags, &records).map_err(|error| options.proxy_refusal().into_iter().fold(error, Error::and))?;
    Ok((selected.config.clone(), selected.warnings(&records)))
}
