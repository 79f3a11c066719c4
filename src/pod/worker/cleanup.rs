//! The state machine that removes a terminated pod from the node. It does no I/O and reads no clock.
//!
//! A deleted pod's object may go as soon as its volumes and cgroup are released, before its containers and files are
//! removed. Only a few pods at a time may do that, so that a node which has been drained is also a clean one.
//! The logs go last, once log shippers have had time to read their last lines.

use std::time::Duration;

use tokio::time::Instant;

use crate::pod::desired_state::DesiredState;
use crate::pod::worker_view::Stage;

/// A removal that hangs keeps a deleted pod's object for no longer than this.
const EARLY_REMOVAL_TIMEOUT: Duration = Duration::from_secs(20);

/// How long a pod's logs stay after the exit of its last container, at the least.
pub const LOG_GRACE_PERIOD: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PodCleanup {
    /// The volumes and the cgroup are being torn down.
    Releasing,
    /// Until the API server has the final status, the containers are the only record of it.
    AwaitingFinalStatus {
        deadline: Instant,
    },
    /// The containers and files are being removed, before the object may go.
    RemovingEarly {
        deadline: Instant,
    },
    /// The containers and their logs stay for as long as someone can ask for them.
    Retained,
    Removing,
    /// Only the logs are left.
    KeepingLogs {
        deadline: Instant,
    },
    RemovingLogs,
    /// The pod's source still has it, so its final status stays in the pod store.
    Removed,
    Finished,
}

#[derive(Clone, Copy)]
pub enum CleanupEvent {
    /// The desired state has changed, or the deadline has come.
    InputsChanged,
    /// `must_remove_first` is set for a deleted pod while too many others have their removal still before them.
    Released {
        must_remove_first: bool,
    },
    /// `logs_needed_until` is the end of their [`LOG_GRACE_PERIOD`].
    Removed {
        logs_needed_until: Instant,
    },
    LogsRemoved,
}

#[derive(Debug, PartialEq)]
pub enum CleanupEffect {
    /// Remove the pod's containers, sandboxes and directory.
    Remove,
    RemoveLogs,
    CancelRemoval,
    Publish(Stage),
}

impl PodCleanup {
    pub fn handle(&mut self, mut event: CleanupEvent, desired: &DesiredState, now: Instant) -> Vec<CleanupEffect> {
        let mut effects = Vec::new();
        while let Some(next) = self.step(event, desired, now, &mut effects) {
            *self = next;
            event = CleanupEvent::InputsChanged;
        }
        effects
    }

    pub fn next_timer(self) -> Option<Instant> {
        match self {
            Self::AwaitingFinalStatus { deadline }
            | Self::RemovingEarly { deadline }
            | Self::KeepingLogs { deadline } => Some(deadline),
            _ => None,
        }
    }

    fn step(
        self,
        event: CleanupEvent,
        desired: &DesiredState,
        now: Instant,
        effects: &mut Vec<CleanupEffect>,
    ) -> Option<Self> {
        let is_late = self.next_timer().is_some_and(|deadline| now >= deadline);
        let is_discarded = desired.discarded || desired.failure.as_ref().is_some_and(|why| why.discards);
        let next = match (self, event) {
            (Self::Releasing, CleanupEvent::Released { must_remove_first: true }) => {
                Self::AwaitingFinalStatus { deadline: now + EARLY_REMOVAL_TIMEOUT }
            }
            (Self::Releasing, CleanupEvent::Released { .. })
            | (Self::RemovingEarly { .. }, CleanupEvent::Removed { .. }) => Self::Retained,
            (Self::AwaitingFinalStatus { deadline }, _) if desired.is_end_reported() => {
                Self::RemovingEarly { deadline }
            }
            (Self::AwaitingFinalStatus { .. }, _) if is_late => Self::Retained,
            (Self::RemovingEarly { .. }, _) if is_late => {
                effects.push(CleanupEffect::CancelRemoval);
                Self::Retained
            }
            (Self::Retained, _) if desired.removed || is_discarded => Self::Removing,
            (Self::Removing, CleanupEvent::Removed { logs_needed_until }) => {
                Self::KeepingLogs { deadline: logs_needed_until }
            }
            // A node that is short of room cannot wait.
            (Self::KeepingLogs { .. }, _) if is_late || is_discarded => Self::RemovingLogs,
            (Self::RemovingLogs, CleanupEvent::LogsRemoved) => Self::Removed,
            (Self::Removed, _) if desired.removed => Self::Finished,
            _ => return None,
        };
        effects.extend(match next {
            Self::RemovingEarly { .. } | Self::Removing => Some(CleanupEffect::Remove),
            Self::RemovingLogs => Some(CleanupEffect::RemoveLogs),
            Self::Retained => Some(CleanupEffect::Publish(Stage::Released)),
            Self::Removed => Some(CleanupEffect::Publish(Stage::Removed)),
            _ => None,
        });
        Some(next)
    }
}
