//! The desired and the actual state of one volume, from which the next operation follows. This module does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use keelet_model::AccessMode;
use tokio::time::Instant;

use super::operation::{Layer, Operation};
use crate::flow_control::BackOff;
use crate::volume::error::Conflict;
use crate::volume::mount_request::MountRequest;
use crate::volume::mounted::MountedVolume;
use crate::volume::operations::mount_volume;
use crate::volume::plugins::registry::VolumeSpecExt;
use crate::volume::spec::{PodVolume, VolumeSpec};

const SET_UP_DELAYS: BackOff = BackOff::new(Duration::from_millis(500), Duration::from_secs(122));
/// These delays are short, because another node may be waiting for the volume.
const TEAR_DOWN_DELAYS: BackOff = BackOff::new(Duration::from_millis(100), Duration::from_secs(10));

/// What a volume's worker has to do next.
pub enum NextAction {
    Do(Operation),
    /// Wait until this time, or until a pod comes or goes.
    Wait(Option<Instant>),
    /// Nothing of the volume is wanted or left.
    Done,
}

/// What the node showed of a pod's mount when keelet started.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Eq, Ord)]
pub enum MountEvidence {
    /// The pod has no directory for the volume, so no container has it and nobody will ask for the unmount.
    Orphaned,
    NotMounted,
    MaybeInUse,
}

/// How far the unmounting of one pod's mounts has come.
#[derive(PartialEq)]
pub enum UnmountProgress {
    Pending,
    Done,
    /// The latest attempt has failed, or is taking long, as this message says. The work goes on.
    Failed(String),
}

enum DesiredState {
    /// The mount was found on the node, and its pod has yet to ask for it or to be removed.
    Unknown,
    Present(Arc<MountRequest>),
    Absent,
}

#[derive(PartialEq)]
enum ActualState {
    /// The pod has no part in the volume yet, and may have to wait for other pods to leave.
    NotAdmitted,
    /// The pod keeps the volume on the node, but nothing is mounted for it.
    Reserved,
    /// Something may be mounted for the pod, but no container has been given it.
    MountAttempted,
    /// Something may be mounted for the pod, and containers may be using it.
    Uncertain,
    Mounted(MountedVolume),
}

struct PodState {
    desired: DesiredState,
    actual: ActualState,
    is_recorded: bool,
    needs_refresh: bool,
    /// An unmount is in progress, which may run beside other operations.
    is_unmounting: bool,
    retry: Retry,
}

impl PodState {
    fn new(desired: DesiredState, actual: ActualState) -> Self {
        Self {
            desired,
            actual,
            is_recorded: false,
            needs_refresh: false,
            is_unmounting: false,
            retry: Retry::new(SET_UP_DELAYS),
        }
    }

    fn may_be_mounted(&self) -> bool {
        !matches!(self.actual, ActualState::NotAdmitted | ActualState::Reserved)
    }
}

struct Retry {
    delays: BackOff,
    not_before: Option<Instant>,
    problem: Option<String>,
}

impl Retry {
    fn new(delays: BackOff) -> Self {
        Self { delays, not_before: None, problem: None }
    }

    fn is_due(&self, now: Instant) -> bool {
        self.not_before.is_none_or(|at| at <= now)
    }

    fn fail(&mut self, problem: String, now: Instant) {
        self.not_before = Some(now + self.delays.step());
        self.problem = Some(problem);
    }
}

/// The state machine of one volume and of the pods that want it or have it.
pub struct VolumeState {
    pub spec: VolumeSpec,
    /// All layers up to this one are known to be set up.
    confirmed: Layer,
    /// No layer above this one can exist.
    attempted: Layer,
    pod_states: BTreeMap<PodVolume, PodState>,
    /// This is set after a failure, so that what no container uses is undone rather than kept until the next try.
    must_roll_back: bool,
    tear_down_retry: Retry,
}

impl VolumeState {
    pub fn new(spec: VolumeSpec) -> Self {
        Self {
            spec,
            confirmed: Layer::None,
            attempted: Layer::None,
            pod_states: BTreeMap::new(),
            must_roll_back: false,
            tear_down_retry: Retry::new(TEAR_DOWN_DELAYS),
        }
    }

    /// Returns the state of a volume from before a restart. Any operation may have been done, and none is known to be.
    pub fn reconstructed(spec: VolumeSpec, pod_volumes: BTreeMap<PodVolume, MountEvidence>) -> Self {
        let pod_states = pod_volumes.into_iter().map(|(pod_volume, found)| match found {
            MountEvidence::Orphaned => (pod_volume, PodState::new(DesiredState::Absent, ActualState::Uncertain)),
            MountEvidence::NotMounted => (pod_volume, PodState::new(DesiredState::Unknown, ActualState::Reserved)),
            MountEvidence::MaybeInUse => (pod_volume, PodState::new(DesiredState::Unknown, ActualState::Uncertain)),
        });
        Self { attempted: Layer::DeviceMounted, pod_states: pod_states.collect(), ..Self::new(spec) }
    }

    /// Enters or renews a pod's request. Returns whether there may be something new to do.
    pub fn add_pod(&mut self, request: Arc<MountRequest>) -> bool {
        let pod_state = self
            .pod_states
            .entry(request.pod_volume())
            .or_insert_with(|| PodState::new(DesiredState::Unknown, ActualState::NotAdmitted));
        let is_known = matches!(&pod_state.desired, DesiredState::Present(known) if known.spec == request.spec);
        if matches!(pod_state.desired, DesiredState::Absent) {
            pod_state.retry = Retry::new(SET_UP_DELAYS);
        }
        pod_state.needs_refresh =
            mount_volume::needs_refresh(&request) && matches!(pod_state.actual, ActualState::Mounted(_));
        pod_state.desired = DesiredState::Present(request);
        !is_known || pod_state.needs_refresh
    }

    /// Marks a pod's mounts for removal. Its containers must have ended. Returns whether that has changed anything.
    pub fn remove_pod(&mut self, pod: &str) -> bool {
        let mut had_pod = false;
        self.pod_states.retain(|pod_volume, pod_state| {
            if pod_volume.pod == pod && !matches!(pod_state.desired, DesiredState::Absent) {
                pod_state.desired = DesiredState::Absent;
                pod_state.retry = Retry::new(TEAR_DOWN_DELAYS);
                had_pod = true;
            }
            pod_volume.pod != pod || pod_state.may_be_mounted()
        });
        if had_pod {
            self.retry_waiting_pods();
        }
        had_pod
    }

    /// Ends every back-off.
    pub fn clear_back_offs(&mut self) {
        for pod_state in self.pod_states.values_mut() {
            pod_state.retry.not_before = None;
        }
        self.tear_down_retry.not_before = None;
    }

    pub fn mounted(&self, pod_volume: &PodVolume) -> Option<&MountedVolume> {
        match &self.pod_states.get(pod_volume)?.actual {
            ActualState::Mounted(mounted) => Some(mounted),
            _ => None,
        }
    }

    /// The result is `Done` also for a pod that never had the volume.
    pub fn unmount_progress(&self, pod: &str) -> UnmountProgress {
        let mut own = self.pod_states.iter().filter(|(pod_volume, _)| pod_volume.pod == pod).peekable();
        match own.peek() {
            None => UnmountProgress::Done,
            Some(_) => own
                .find_map(|(_, pod_state)| pod_state.retry.problem.clone())
                .map_or(UnmountProgress::Pending, UnmountProgress::Failed),
        }
    }

    /// Returns the pods' mounts that belong in the record.
    pub fn pod_volumes(&self) -> BTreeSet<PodVolume> {
        self.pod_states
            .iter()
            .filter(|(_, pod_state)| pod_state.actual != ActualState::NotAdmitted)
            .map(|(pod_volume, _)| pod_volume.clone())
            .collect()
    }

    pub fn is_done(&self) -> bool {
        self.pod_states.is_empty() && self.attempted == Layer::None
    }

    /// Chooses the next operation, and assumes from now on that it may have had its effect.
    pub fn begin_next_operation(&mut self, now: Instant) -> NextAction {
        self.update_attachable();
        let Some(operation) = self.plan(now) else {
            let retries = self.pod_states.values().map(|pod_state| &pod_state.retry).chain([&self.tear_down_retry]);
            let next = retries.filter_map(|retry| retry.not_before).filter(|at| *at > now).min();
            return if self.is_done() { NextAction::Done } else { NextAction::Wait(next) };
        };
        let pod_state = operation.pod_volume().and_then(|pod_volume| self.pod_states.get_mut(&pod_volume));
        match (&operation, pod_state) {
            (Operation::Record(request), Some(pod_state)) => {
                if pod_state.actual == ActualState::NotAdmitted {
                    pod_state.actual = ActualState::Reserved;
                }
                if self.attempted == Layer::None || self.spec.is_partial {
                    self.spec = request.spec.clone();
                }
                self.attempted = self.attempted.max(Layer::Recorded);
            }
            (Operation::SetUp(layer, _), _) => {
                self.attempted = self.attempted.max(*layer);
                self.tear_down_retry = Retry::new(TEAR_DOWN_DELAYS);
            }
            (Operation::Mount(_), Some(pod_state)) if pod_state.actual == ActualState::Reserved => {
                pod_state.actual = ActualState::MountAttempted
            }
            (Operation::Refresh(_), Some(pod_state)) => pod_state.needs_refresh = false,
            (Operation::Unmount(_), Some(pod_state)) => {
                pod_state.actual = ActualState::MountAttempted;
                pod_state.is_unmounting = true;
            }
            (Operation::TearDown(layer), _) => self.confirmed = self.confirmed.min(layer.below()),
            _ => {}
        }
        NextAction::Do(operation)
    }

    /// Enters the success of an operation. `mounted` is the result of a mount.
    pub fn succeed(&mut self, operation: &Operation, mounted: Option<MountedVolume>) {
        let pod_volume = operation.pod_volume();
        match (operation, pod_volume.as_ref().and_then(|pod_volume| self.pod_states.get_mut(pod_volume))) {
            (Operation::Record(_), Some(pod_state)) if pod_state.actual != ActualState::NotAdmitted => {
                pod_state.is_recorded = true;
                self.confirmed = self.confirmed.max(Layer::Recorded);
            }
            (Operation::SetUp(layer, _), _) => self.confirmed = *layer,
            (Operation::Mount(request), Some(pod_state)) => {
                pod_state.needs_refresh = request.spec.plugin().properties().refreshes_after_mount;
                pod_state.actual = mounted.map_or(ActualState::Uncertain, ActualState::Mounted);
                self.must_roll_back = false;
            }
            (Operation::Unmount(_), Some(pod_state)) if matches!(pod_state.desired, DesiredState::Absent) => {
                self.pod_states.retain(|other, _| Some(other) != pod_volume.as_ref());
                self.retry_waiting_pods();
            }
            (Operation::Unmount(_), Some(pod_state)) => {
                pod_state.actual = ActualState::Reserved;
                pod_state.is_unmounting = false;
            }
            (Operation::TearDown(layer), _) => {
                self.attempted = layer.below();
                self.must_roll_back = false;
                self.tear_down_retry = Retry::new(TEAR_DOWN_DELAYS);
            }
            _ => {}
        }
    }

    /// Enters the failure of an operation, and delays its next try. A refresh is instead repeated at the next sync.
    pub fn fail(&mut self, operation: &Operation, problem: String, now: Instant) {
        match operation {
            Operation::SetUp(Layer::DeviceMounted, _) | Operation::Mount(_) if self.rolls_back_failures() => {
                self.must_roll_back = true;
                self.confirmed = self.confirmed.min(Layer::Attached);
            }
            Operation::Unmount(_) | Operation::TearDown(_) => self.must_roll_back = false,
            _ => {}
        }
        match (operation, operation.pod_volume().and_then(|pod_volume| self.pod_states.get_mut(&pod_volume))) {
            (Operation::TearDown(_), _) => self.tear_down_retry.fail(problem, now),
            (Operation::Refresh(_), _) | (_, None) => {}
            (_, Some(pod_state)) => {
                pod_state.is_unmounting = false;
                pod_state.retry.fail(problem, now);
            }
        }
    }

    /// Whether other operations go on beside this one. A CSI driver that hangs on one pod's unmount still serves the
    /// others.
    pub fn runs_concurrently(&self, operation: &Operation) -> bool {
        self.spec.plugin().properties().unmounts_concurrently && matches!(operation, Operation::Unmount(_))
    }

    /// Tells the pods whose removal waits for this operation that it is taking long.
    pub fn report_slow(&mut self, operation: &Operation, problem: &str) {
        let only = operation.pod_volume().filter(|_| self.runs_concurrently(operation));
        let held_up =
            self.pod_states.iter_mut().filter(|(pod_volume, _)| only.as_ref().is_none_or(|only| only == *pod_volume));
        for (_, pod_state) in held_up.filter(|(_, pod_state)| matches!(pod_state.desired, DesiredState::Absent)) {
            pod_state.retry.problem = Some(problem.into());
        }
    }

    /// Follows a CSIDriver that begins or ceases to require attaching, so that the volume enters or leaves
    /// `volumesInUse`. Once attached, it stays listed to its end, or the controller would detach it under its pods.
    fn update_attachable(&mut self) {
        if !self.spec.plugin().properties().attachability_may_change {
            return;
        }
        let admitted = self.pod_states.values().filter(|pod_state| pod_state.actual != ActualState::NotAdmitted);
        let wishes = admitted.filter_map(|pod_state| match &pod_state.desired {
            DesiredState::Present(request) => Some(request.spec.is_attachable),
            _ => None,
        });
        let Some(needs_attaching) = wishes.max() else { return };
        let may_be_attached = self.confirmed >= Layer::Attached || self.attempted > Layer::Attached;
        let is_attachable = needs_attaching || (self.spec.is_attachable && may_be_attached);
        if is_attachable != self.spec.is_attachable {
            self.spec.is_attachable = is_attachable;
            self.confirmed = self.confirmed.min(Layer::Recorded);
            self.pod_states.values_mut().for_each(|pod_state| pod_state.is_recorded = false);
        }
    }

    /// Ends the back-off of the pods that could not have the volume as it was. If possible, it is torn down and set up
    /// anew for them.
    fn retry_waiting_pods(&mut self) {
        let rolls_back_failures = self.rolls_back_failures();
        for pod_state in
            self.pod_states.values_mut().filter(|pod_state| matches!(pod_state.desired, DesiredState::Present(_)))
        {
            let was_backing_off = pod_state.retry.not_before.is_some();
            pod_state.retry.not_before = None;
            self.must_roll_back |= was_backing_off && rolls_back_failures;
        }
    }

    /// A driver that may still be at work after its failure keeps the volume for as long as a pod wants it.
    fn rolls_back_failures(&self) -> bool {
        !self.spec.plugin().properties().has_uncertain_failures
    }

    /// Unmounts come first, then the undoing of a failed set-up, then set-ups, and last the teardown of an unused
    /// volume.
    fn plan(&self, now: Instant) -> Option<Operation> {
        let must_unmount = |pod_state: &PodState| match pod_state.desired {
            _ if pod_state.is_unmounting => false,
            DesiredState::Absent => pod_state.retry.is_due(now),
            _ => self.must_roll_back && pod_state.actual == ActualState::MountAttempted,
        };
        if let Some((pod_volume, _)) = self.pod_states.iter().find(|(_, pod_state)| must_unmount(pod_state)) {
            return Some(Operation::Unmount(pod_volume.clone()));
        }
        if self.must_roll_back
            && self.attempted == Layer::DeviceMounted
            && !self.pod_states.values().any(PodState::may_be_mounted)
        {
            return Some(Operation::TearDown(Layer::DeviceMounted));
        }
        // Writers come first, since the first pod decides whether the global mount is writable.
        let due = self.pod_states.values().filter(|pod_state| pod_state.retry.is_due(now) && !pod_state.is_unmounting);
        let set_ups = due.filter_map(|pod_state| self.set_up(pod_state));
        let set_up = set_ups.min_by_key(|operation| operation.request().is_some_and(|request| request.read_only));
        let is_unused = self.pod_states.values().all(|pod_state| pod_state.actual == ActualState::NotAdmitted);
        let may_tear_down = is_unused && self.attempted > Layer::None && self.tear_down_retry.is_due(now);
        match set_up {
            None | Some(Operation::Refuse(..)) if may_tear_down => Some(Operation::TearDown(self.attempted)),
            other => other,
        }
    }

    /// Returns the next operation towards giving this pod the volume.
    fn set_up(&self, pod_state: &PodState) -> Option<Operation> {
        let DesiredState::Present(request) = &pod_state.desired else { return None };
        let request = request.clone();
        if let ActualState::Mounted(_) = pod_state.actual {
            return pod_state.needs_refresh.then_some(Operation::Refresh(request));
        }
        Some(match (self.conflict(pod_state, &request), self.confirmed.above()) {
            (Some(conflict), _) => Operation::Refuse(request, conflict),
            _ if !pod_state.is_recorded => Operation::Record(request),
            (_, Some(layer)) => Operation::SetUp(layer, request),
            (_, None) => Operation::Mount(request),
        })
    }

    /// Tells why the pod cannot have the volume while its other pods do.
    fn conflict(&self, pod_state: &PodState, request: &MountRequest) -> Option<Conflict> {
        let is_other_admitted_pod = |(pod_volume, other): (&PodVolume, &PodState)| {
            pod_volume.pod != request.pod.meta.uid && other.actual != ActualState::NotAdmitted
        };
        let is_exclusive = request.access_modes.contains(&AccessMode::ReadWriteOncePod);
        if is_exclusive
            && pod_state.actual == ActualState::NotAdmitted
            && self.pod_states.iter().any(is_other_admitted_pod)
        {
            return Some(Conflict::ReadWriteOncePod);
        }
        // A pod that already has the volume is not refused for its label, which may have been reconstructed wrongly.
        let label = if pod_state.actual == ActualState::NotAdmitted {
            &request.spec.selinux_label
        } else {
            &self.spec.selinux_label
        };
        let wanted = VolumeSpec { selinux_label: label.clone(), ..request.spec.clone() };
        let difference = self.spec.mismatch(&wanted).filter(|_| self.attempted > Layer::None)?;
        Some(Conflict::Mismatch(difference))
    }
}

#[cfg(test)]
mod tests;
