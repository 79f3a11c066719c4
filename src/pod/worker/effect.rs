//! What a worker's state machine asks its task to do.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::PodStatus;
use tokio::time::Instant;

use super::plan::{ActionKey, Start, StopReason};
use super::resize::ResizeChange;
use super::waits::NamedWait;
use crate::pod::observed_state::{Instance, Sandbox};
use crate::pod::probe::ProbeStatus;
use crate::pod::worker_view::WorkerView;
use crate::volume::MountedVolumes;

pub enum Effect {
    /// Read the runtime, and deliver the outcome before any other event.
    Observe,
    /// Watch what runs of the pod for its exit, and nothing else.
    WatchExits,
    /// Carry out the operation after the delay, and report its end under this key.
    Run {
        key: ActionKey,
        operation: Operation,
        delay: Option<Duration>,
    },
    /// End this operation's wait for an image, a hook or a delay.
    Cancel(ActionKey),
    /// Replaces any prober that the container with this id has.
    StartProber {
        id: String,
        name: String,
        started_at: Timestamp,
        initial: ProbeStatus,
    },
    StopProber {
        id: String,
    },
    /// Set up the pod's volumes, and follow the ConfigMaps and Secrets that it refers to.
    SetUpVolumes,
    /// Begin to pull the images of these containers, ahead of their turns.
    PullImages {
        containers: Vec<String>,
    },
    /// The labels, annotations or spec that the pod's volumes show have changed.
    UpdateVolumes,
    UpdateTermination(Termination),
    Publish(WorkerView),
    /// Replaces what `keelet explain` says that the pod waits for.
    ShowWaits(Vec<NamedWait>),
    /// Record an event about the pod, or about the container of this name.
    Record {
        container: Option<String>,
        is_warning: bool,
        reason: &'static str,
        message: String,
    },
    /// The pod has no sandbox yet, so its start is timed from now.
    StartupBegan,
    /// The pod runs, this long after its start began.
    StartupTook(Duration),
    /// All containers have started for the first time, and this is the status that shows it.
    ContainersStarted(Box<PodStatus>),
    /// The pod has become ready for the first time, or never will.
    StartupEnded,
}

/// A planned action, with all that it needs to know of the pod's state.
pub enum Operation {
    /// A pod that has had a sandbox keeps its runtime `handler`.
    RunSandbox {
        attempt: u32,
        handler: Option<String>,
    },
    StopSandbox {
        id: String,
    },
    RemoveSandbox {
        id: String,
    },
    StartContainer(Box<StartRequest>),
    /// The preStop hook runs at once, but the signal waits until the instances in `after` have exited.
    StopContainer {
        instance: Box<Instance>,
        reason: StopReason,
        after: Vec<String>,
    },
    RemoveContainer(Box<Instance>),
    /// Marks these instances as belonging to the time before a restart of all containers.
    Reset {
        ids: Vec<String>,
    },
    Resize(Box<ResizeChange>),
}

pub struct StartRequest {
    pub start: Start,
    pub sandbox: Sandbox,
    pub volumes: MountedVolumes,
    /// The id of the container whose processes an ephemeral container sees.
    pub target_id: Option<String>,
    /// Why the last pull failed, for as long as the next is not due.
    pub pull_backing_off_from: Option<String>,
}

/// What the stops that are under way have to know.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Termination {
    /// When the whole pod has to be gone. It is set once the pod terminates, and only ever moves closer.
    pub deadline: Option<Instant>,
    /// The ids of the instances that are known to have exited.
    pub ended: BTreeSet<String>,
}

impl Operation {
    /// The name of its span in a trace.
    pub fn name(&self) -> &'static str {
        match self {
            Self::RunSandbox { .. } => "createPodSandbox",
            Self::StartContainer(_) => "startContainer",
            Self::Resize(_) => "resizePod",
            Self::StopContainer { .. } => "killContainer",
            Self::Reset { .. } => "resetContainers",
            Self::RemoveContainer(_) => "removeContainer",
            Self::StopSandbox { .. } => "stopPodSandbox",
            Self::RemoveSandbox { .. } => "removePodSandbox",
        }
    }
}
