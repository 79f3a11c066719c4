//! Keeps account of a pod's operations: which are under way, and which wait after a failure.

use std::collections::{BTreeMap, BTreeSet};

use tokio::time::Instant;

use super::back_off::BackOffs;
use super::effect::{Effect, Operation};
use super::plan::ActionKey;
use super::repeats::Repeats;
use crate::pod::WaitingReason;

#[derive(PartialEq)]
enum InFlight {
    Running,
    /// It has been told to end, so its failure calls for no back-off.
    Cancelled,
}

#[derive(Default)]
pub struct Operations {
    in_flight: BTreeMap<ActionKey, InFlight>,
    repeats: Repeats,
    pub back_offs: BackOffs,
}

impl Operations {
    pub fn begin(&mut self, key: ActionKey, operation: Operation, now: Instant) -> Effect {
        let delay = match operation {
            Operation::RunSandbox { .. }
            | Operation::StopContainer { .. }
            | Operation::RemoveContainer(_)
            | Operation::RemoveSandbox { .. } => self.repeats.delay(&key, now),
            Operation::StartContainer(_)
            | Operation::StopSandbox { .. }
            | Operation::Reset { .. }
            | Operation::Resize(_) => None,
        };
        self.in_flight.insert(key.clone(), InFlight::Running);
        Effect::Run { key, operation, delay }
    }

    pub fn finish(&mut self, key: ActionKey, outcome: Result<(), WaitingReason>, now: Instant) {
        let was_cancelled = self.in_flight.remove(&key) == Some(InFlight::Cancelled);
        if outcome.is_err() {
            self.repeats.forget(&key);
        }
        match outcome {
            Err(reason) if !was_cancelled => self.back_offs.record(key, reason, None, now),
            _ => self.back_offs.forget(&key),
        }
    }

    /// `None` if no such operation runs, or it has been cancelled before.
    pub fn cancel(&mut self, key: ActionKey) -> Option<Effect> {
        let state = self.in_flight.get_mut(&key).filter(|state| **state == InFlight::Running)?;
        *state = InFlight::Cancelled;
        Some(Effect::Cancel(key))
    }

    pub fn cancel_all(&mut self) -> Vec<Effect> {
        self.in_flight().into_iter().filter_map(|key| self.cancel(key)).collect()
    }

    pub fn in_flight(&self) -> BTreeSet<ActionKey> {
        self.in_flight.keys().cloned().collect()
    }

    /// The names of the containers whose start is under way.
    pub fn starting(&self) -> Vec<String> {
        let name = |key: &ActionKey| if let ActionKey::Start(name) = key { Some(name.clone()) } else { None };
        self.in_flight.keys().filter_map(name).collect()
    }
}
