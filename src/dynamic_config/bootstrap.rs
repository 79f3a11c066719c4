//! Which configuration a process starts on. It needs no API server.

use std::sync::Arc;

use keelet_config::flags::Flags;
use keelet_config::{Config, Error, Options};

use super::checkpoint::{Checkpoint, title};
use super::status::Problem;
use super::store::{Assigned, Records, Standing};

#[derive(Clone)]
pub struct Choice {
    pub config: Arc<Config>,
    /// `None` for the local configuration.
    pub checkpoint: Option<Checkpoint>,
    /// Set while the choice is on trial: the one that would take its place.
    pub fallback: Option<Arc<Config>>,
    /// Why the choice is not the assigned configuration.
    pub problem: Option<Problem>,
}

/// The assigned checkpoint, else last-known-good, else the local configuration.
pub fn choose(flags: &Flags, records: &Records) -> Result<Choice, Error> {
    let mut choice = Choice { config: Config::load(flags)?.into(), checkpoint: None, fallback: None, problem: None };
    let load = |checkpoint: &Checkpoint| match &records.unfit {
        Some((unfit, cause)) if unfit.is_same(checkpoint) => {
            Err(Error::new(&checkpoint.source, format!("keelet can no longer start on it: {cause}")))
        }
        _ => checkpoint.load(flags),
    };
    if let Some(good) = &records.last_known_good {
        match load(good) {
            Ok(config) => (choice.config, choice.checkpoint) = (config.into(), Some(good.clone())),
            Err(error) => choice.problem = Some(Problem::refused(error)),
        }
    }
    let Some(Assigned { checkpoint, standing }) = &records.assigned else { return Ok(choice) };
    match standing {
        Standing::RolledBack { cause, .. } => {
            return Ok(Choice { problem: Some(Problem::rolled_back(&checkpoint.source, cause)), ..choice });
        }
        Standing::Postponed => return Ok(choice),
        Standing::Clear | Standing::OnTrial { .. } => {}
    }
    let is_proven = choice.checkpoint.as_ref().is_some_and(|good| good.is_same(checkpoint));
    Ok(match load(checkpoint) {
        Ok(config) => {
            let fallback = (!is_proven).then_some(choice.config);
            Choice { config: config.into(), checkpoint: Some(checkpoint.clone()), fallback, problem: None }
        }
        Err(error) => Choice { problem: Some(Problem::refused(error)), ..choice },
    })
}

impl Choice {
    pub fn title(&self) -> String {
        title(self.checkpoint.as_ref())
    }

    pub fn is_same(&self, other: &Self) -> bool {
        match (&self.checkpoint, &other.checkpoint) {
            (Some(own), Some(other)) => own.is_same(other),
            (own, other) => own == other,
        }
    }

    /// What an operator should know about it.
    pub fn warnings(&self, records: &Records) -> Vec<String> {
        let damaged = records.damaged.iter().map(|(path, error)| format!("cannot use {}: {error}", path.display()));
        let problem = self.problem.as_ref().map(|problem| format!("using {}: {}", self.title(), problem.message));
        self.config.warnings.iter().cloned().chain(damaged).chain(problem).collect()
    }
}

/// The configuration that the daemon runs on or would, and warnings. It changes nothing.
pub fn preview(flags: &Flags) -> Result<(Arc<Config>, Vec<String>), Error> {
    let records = Options::of(flags)?.dynamic_config_dir.as_deref().map(Records::read).unwrap_or_default();
    let choice = choose(flags, &records)?;
    Ok((choice.config.clone(), choice.warnings(&records)))
}
