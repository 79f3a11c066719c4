//! What the pod manager knows of each worker, and which pods hold the node's resources.

use std::collections::BTreeMap;
use std::sync::Arc;

use keelet_model::{CPU, MEMORY, Pod, QosClass, ResourceAmounts};

use crate::pod::admission::{AdmittedPod, resize};
use crate::pod::desired_state::DesiredState;
use crate::resources::QosRequests;

#[derive(Clone, Copy, PartialEq)]
pub enum WorkerState {
    Admitted,
    /// The pod is being evicted. It holds its resources until it has stopped, and new pods may wait for them.
    Evicted,
    /// The pod holds no resources: it was refused, had ended before, or has stopped.
    Inactive,
}

pub struct Worker {
    pub state: WorkerState,
    /// The pod as its source has it. The worker's differs while a resize is pending.
    pub wanted: Arc<Pod>,
    /// The version from the source that the desired state was last made from.
    pub last_synced: Arc<Pod>,
    /// Set while a resize is pending, to its place in the order of arrival. Those from before keelet started have 0.
    pub pending_resize_turn: Option<u64>,
    pub requests: ResourceAmounts,
    qos: QosClass,
    desired: DesiredState,
    has_unsent_change: bool,
}

impl Worker {
    /// A pod that was being resized when keelet stopped begins with the sizes that its status records as allocated.
    pub fn new(mut desired: DesiredState, state: WorkerState) -> Self {
        let wanted = desired.pod.clone();
        let allocated = resize::as_last_allocated(&wanted);
        let pending_resize_turn = allocated.as_ref().map(|_| 0);
        desired.pod = allocated.map_or(desired.pod, Arc::new);
        Self {
            state,
            last_synced: wanted.clone(),
            wanted,
            pending_resize_turn,
            requests: desired.pod.requests(),
            qos: desired.pod.qos(),
            desired,
            has_unsent_change: false,
        }
    }

    pub fn desired(&self) -> &DesiredState {
        &self.desired
    }

    /// The worker is woken only if `change` changes something.
    pub fn change_desired(&mut self, change: impl FnOnce(&mut DesiredState)) {
        let before = self.desired.clone();
        change(&mut self.desired);
        self.has_unsent_change |= !self.desired.is_same(&before);
    }

    pub fn take_change(&mut self) -> Option<DesiredState> {
        let change = self.has_unsent_change.then(|| self.desired.clone());
        self.has_unsent_change = false;
        change
    }

    pub fn holds_resources(&self) -> bool {
        self.state != WorkerState::Inactive
    }
}

/// Keyed by pod UID.
pub type Workers = BTreeMap<String, Worker>;

/// The pods that hold resources, without the one whose UID is `except`.
pub fn admitted_pods<'a>(workers: &'a Workers, except: &str) -> Vec<AdmittedPod<'a>> {
    let others = workers.iter().filter(|(uid, worker)| *uid != except && worker.holds_resources());
    let admitted_pod = |(_, worker): (_, &'a Worker)| AdmittedPod {
        is_terminating: worker.desired.removed
            || worker.desired.failure.is_some()
            || worker.state == WorkerState::Evicted,
        pod: worker.desired.pod.clone(),
        requests: &worker.requests,
    };
    others.map(admitted_pod).collect()
}

pub fn qos_requests(workers: &Workers) -> QosRequests {
    let sum = |qos, resource| {
        let of_class = workers.values().filter(|worker| worker.qos == qos && worker.holds_resources());
        of_class.fold(0, |sum: i64, worker| sum.saturating_add(worker.requests.get(resource)))
    };
    QosRequests {
        burstable_milli_cpus: sum(QosClass::Burstable, CPU),
        burstable_memory: sum(QosClass::Burstable, MEMORY),
        guaranteed_memory: sum(QosClass::Guaranteed, MEMORY),
    }
}
