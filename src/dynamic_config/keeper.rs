//! The owner of the records, and every step that changes them. It knows no clock and no API server.

use std::io;

use keelet_config::Config;
use keelet_config::flags::Flags;

use super::bootstrap::{Choice, choose};
use super::checkpoint::Checkpoint;
use super::source::Wanted;
use super::status::Problem;
use super::store::{Assigned, Records, Standing, Store};

pub struct Keeper {
    flags: Flags,
    store: Store,
    /// What this process runs on.
    pub active: Choice,
}

impl Keeper {
    /// Judges how the last process ended, chooses, and records a trial before it begins.
    pub fn boot(flags: Flags, mut store: Store, boot_id: &str) -> Result<Self, keelet_config::Error> {
        // One that the machine's end cut short has another boot's ID, and begins anew.
        let on_trial = Standing::OnTrial { boot_id: boot_id.into() };
        let mut active = choose(&flags, &store.records)?;
        if active.fallback.is_some() {
            if store.records.assigned.as_ref().is_some_and(|assigned| assigned.standing == on_trial) {
                store.roll_back("keelet crashed, hung or was killed during the trial".into());
            } else if let Err(error) = store.set_standing(on_trial) {
                store.roll_back(format!("its trial could not be recorded: {error}"));
            }
            active = choose(&flags, &store.records)?;
        }
        Ok(Self { flags, store, active })
    }

    pub fn records(&self) -> &Records {
        &self.store.records
    }

    /// Validates what the cluster asks for, and makes it the assigned checkpoint.
    pub fn assign(&mut self, wanted: &Wanted) -> Result<(), Problem> {
        let outcome = match wanted {
            Wanted::Local => return self.return_to_local(),
            Wanted::Found(checkpoint) if self.is_assigned(checkpoint) => return Ok(self.refresh(checkpoint)?),
            Wanted::Found(checkpoint) => checkpoint.load(&self.flags).map(|_| checkpoint).map_err(Problem::refused),
            Wanted::Unusable(_, problem) => Err(problem.clone()),
        };
        match outcome {
            Ok(valid) => {
                Ok(self.store.set_assigned(Some(Assigned { checkpoint: valid.clone(), standing: Standing::Clear }))?)
            }
            Err(problem) => self.forgive_unless(wanted).map_err(Problem::from).and(Err(problem)),
        }
    }

    fn is_assigned(&self, checkpoint: &Checkpoint) -> bool {
        self.records().assigned.as_ref().is_some_and(|assigned| assigned.checkpoint.is_same(checkpoint))
    }

    /// Follows a change of metadata, so that the status names the ConfigMap's current version.
    /// It also ends a postponement, because a process that hears from the cluster runs.
    fn refresh(&mut self, checkpoint: &Checkpoint) -> io::Result<()> {
        if self.records().last_known_good.as_ref().is_some_and(|good| good.is_same(checkpoint)) {
            self.store.set_last_known_good(Some(checkpoint.clone()))?;
        }
        let standing = self.records().assigned.as_ref().map(|assigned| assigned.standing.clone());
        let standing = standing.filter(|standing| *standing != Standing::Postponed).unwrap_or(Standing::Clear);
        self.store.set_assigned(Some(Assigned { checkpoint: checkpoint.clone(), standing }))
    }

    /// A checkpoint that was rolled back gets a new trial once anything else has been assigned, usable or not.
    fn forgive_unless(&mut self, wanted: &Wanted) -> io::Result<()> {
        let Some(Assigned { checkpoint, standing: Standing::RolledBack { .. } }) = &self.records().assigned else {
            return Ok(());
        };
        match wanted {
            Wanted::Unusable(source, _) if source.name == checkpoint.source.name => Ok(()),
            _ => self.store.set_assigned(None),
        }
    }

    fn return_to_local(&mut self) -> Result<(), Problem> {
        if self.active.checkpoint.is_some() {
            Config::load(&self.flags).map_err(Problem::refused)?;
        }
        // In this order, a crash in between leaves a proven configuration.
        self.store.set_assigned(None)?;
        Ok(self.store.set_last_known_good(None)?)
    }

    /// What a new process would run on, if that is not what this one does.
    pub fn successor(&mut self) -> Result<Option<Choice>, Problem> {
        let next = choose(&self.flags, self.records()).map_err(Problem::refused)?;
        if !next.is_same(&self.active) {
            return Ok(Some(next));
        }
        self.active.checkpoint = next.checkpoint;
        self.active.problem = next.problem;
        Ok(None)
    }

    /// Whether this process runs on trial, and what it runs on is still assigned.
    pub fn is_on_trial(&self) -> bool {
        let is_open = |assigned: &Assigned| matches!(assigned.standing, Standing::OnTrial { .. });
        self.active.fallback.is_some() && self.records().assigned.as_ref().is_some_and(is_open)
    }

    pub fn pass_trial(&mut self) -> io::Result<()> {
        self.store.set_last_known_good(self.active.checkpoint.clone())?;
        self.active.fallback = None;
        // If this fails, the record of the trial stays, and no boot heeds it for a proven checkpoint.
        self.store.set_standing(Standing::Clear).ok();
        Ok(())
    }

    pub fn fail_trial(&mut self, cause: String) {
        if self.is_on_trial() {
            self.store.roll_back(cause);
        }
    }

    /// If the fallback cannot start either, the fault is the machine's, as it may be for a while after a reboot.
    pub fn fail_start(&mut self, cause: String) {
        if self.unannounced_rollback().is_some() {
            // If this fails, the rollback stands.
            self.store.set_standing(Standing::Postponed).ok();
        }
        self.fail_trial(cause);
    }

    /// For an orderly stop. The next process begins the trial anew.
    pub fn suspend_trial(&mut self) -> io::Result<()> {
        if self.is_on_trial() { self.store.set_standing(Standing::Clear) } else { Ok(()) }
    }

    /// The rollback that no event has told of yet.
    pub fn unannounced_rollback(&self) -> Option<Problem> {
        match self.records().assigned.as_ref()? {
            Assigned { checkpoint, standing: Standing::RolledBack { cause, is_announced: false } } => {
                Some(Problem::rolled_back(&checkpoint.source, cause))
            }
            _ => None,
        }
    }

    pub fn note_announcement(&mut self) {
        if let Some(Assigned { standing: Standing::RolledBack { cause, .. }, .. }) = self.records().assigned.clone() {
            // If this fails, the event comes twice.
            self.store.set_standing(Standing::RolledBack { cause, is_announced: true }).ok();
        }
    }
}
