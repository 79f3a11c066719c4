//! What a worker publishes about its pod.

use std::path::PathBuf;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::PodStatus;

#[derive(Clone, Default, PartialEq)]
pub struct WorkerView {
    /// `None` until the runtime has answered for the first time.
    pub status: Option<Arc<PodStatus>>,
    /// The UID of the object in the API that the status carries on from. For a static pod, that is its mirror pod.
    pub status_object_uid: Option<String>,
    pub stage: Stage,
    /// Whether the drivers have unprepared the claims of the pod, which has stopped.
    pub has_released_claims: bool,
    pub running: Arc<RunningProcesses>,
}

/// How far a pod's removal from the node has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub enum Stage {
    #[default]
    Live,
    /// Nothing of the pod runs, or ever will again.
    Stopped,
    /// Its volumes and its cgroup are gone too, so its object may be deleted.
    Released,
    /// Its containers, logs and directory are gone too.
    Removed,
}

/// What runs of a pod.
#[derive(Default, PartialEq)]
pub struct RunningProcesses {
    pub sandbox: Option<RunningContainer>,
    pub containers: Vec<RunningContainer>,
    /// How many exited containers the runtime still has.
    pub exited: usize,
}

/// A running container. One without a name is the sandbox's.
#[derive(Default, PartialEq)]
pub struct RunningContainer {
    pub name: String,
    pub id: String,
    pub image: String,
    pub started_at: Timestamp,
    /// Unknown if the runtime does not tell it.
    pub pid: Option<i32>,
    /// Unknown for what runs in a virtual machine.
    pub cgroup: Option<PathBuf>,
    pub log: PathBuf,
}
