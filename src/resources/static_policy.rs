//! What the CPU and memory managers share: a state that exists only under the static policy, and its checkpoint.

use std::io;
use std::sync::Arc;

use tokio::sync::watch;

use super::checkpoint::Checkpoint;
use super::manager::AllocationError;
use crate::metrics::Counter;
use crate::problems::Problem;
use crate::supervisor;

/// The assignments of one resource.
pub trait PolicyState: Send + Sync + 'static {
    /// The name of the task that writes the checkpoint.
    const TASK: &'static str;

    /// Returns the counters of the containers that asked for the resource, and of those that did not get it.
    fn counters() -> [&'static Counter; 2];

    /// Renders the checkpoint.
    fn to_json(&self) -> String;

    /// Sets the gauges that describe the state, or its absence.
    fn update_gauges(_state: Option<&Self>) {}
}

pub struct StaticPolicy<S> {
    /// The state is `None` under any other policy.
    state: watch::Sender<Option<S>>,
    checkpoint: Checkpoint,
}

impl<S: PolicyState> StaticPolicy<S> {
    /// Starts a task that saves the state now, since the file may be that of other settings, and after each change.
    pub fn start(state: Option<S>, checkpoint: Checkpoint) -> io::Result<Arc<Self>> {
        if state.is_none() {
            // A kubelet that replaces keelet would refuse to start on the checkpoint of another policy.
            checkpoint.remove()?;
        }
        S::counters().iter().for_each(|counter| counter.with(&[]).inc_by(0));
        let policy = Arc::new(Self { state: watch::Sender::new(state), checkpoint });
        let saved = policy.clone();
        let mut changes = policy.changes();
        changes.mark_changed();
        supervisor::spawn_vital(S::TASK, async move {
            while changes.changed().await.is_ok() {
                S::update_gauges(changes.borrow().as_ref());
                Problem::StateNotSaved.set(S::TASK, saved.save().await.err());
            }
        });
        Ok(policy)
    }

    pub fn changes(&self) -> watch::Receiver<Option<S>> {
        self.state.subscribe()
    }

    /// Returns the default value if the policy is not the static one.
    pub fn read<T: Default>(&self, reader: impl FnOnce(&S) -> T) -> T {
        self.state.borrow().as_ref().map(reader).unwrap_or_default()
    }

    /// `assign` returns whether the container has got anything.
    pub fn allocate(
        &self,
        assign: impl FnOnce(&mut S) -> Result<bool, AllocationError>,
    ) -> Result<(), AllocationError> {
        let mut outcome = Ok(false);
        self.modify(|state| {
            outcome = assign(state);
            matches!(outcome, Ok(true))
        });
        let [requests, errors] = S::counters();
        requests.with(&[]).inc_by((!matches!(outcome, Ok(false))).into());
        errors.with(&[]).inc_by(outcome.is_err().into());
        outcome.map(drop)
    }

    /// `change` returns whether it has changed the state.
    pub fn modify(&self, change: impl FnOnce(&mut S) -> bool) {
        self.state.send_if_modified(|state| state.as_mut().is_some_and(change));
    }

    pub async fn save(&self) -> io::Result<()> {
        if self.state.borrow().is_none() {
            return Ok(());
        }
        self.checkpoint.save(|| self.read(S::to_json)).await
    }
}
