//! What the pod manager's state machine is told, and what it asks its task to do.

use std::sync::Arc;

use keelet_model::{PendingResize, Pod};

use crate::pod::admission;
use crate::pod::desired_state::DesiredState;
use crate::pod::mirror::MirrorPodChanges;
use crate::pod::relist::Relist;
use crate::pod::sources::Update;
use crate::pod::store::{Coverage, WorkerNotice};
use crate::resources::{QosRequests, ResourceManagers};

pub enum Event {
    /// The Node has changed, or the time has come that the machine asked for.
    InputsChanged,
    Source(Update),
    Relisted(Relist),
    Worker(WorkerNotice),
}

/// What admission consults. All of it is in memory.
pub struct Inputs<'a> {
    pub node: admission::NodeInfo<'a>,
    pub resources: &'a ResourceManagers,
}

/// Workers are named by their pods' UIDs.
pub enum Effect {
    /// `is_leftover` marks an orphan of which nothing runs, whose removal can wait.
    StartWorker {
        desired: DesiredState,
        is_leftover: bool,
    },
    UpdateWorker(DesiredState),
    /// Have the worker observe the runtime again.
    Resync(String),
    /// Take the pod of a finished worker out of the pod store.
    Forget(String),
    RecordRejection {
        pod: Arc<Pod>,
        reason: String,
        message: String,
    },
    RecordPreemption {
        uid: String,
        message: &'static str,
    },
    /// Count a resize from the source's version `before` to `after`, or a change in whether it is pending.
    CountResize {
        before: Arc<Pod>,
        after: Arc<Pod>,
        was_pending: Option<PendingResize>,
        pending: Option<PendingResize>,
    },
    SetMirrors(MirrorPodChanges),
    SetCoverage(Coverage),
    /// The cgroups of the QoS classes are weighted and protected by these.
    SetQosRequests(QosRequests),
}
