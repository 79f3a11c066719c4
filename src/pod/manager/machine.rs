//! The pod manager's state machine. It does no I/O and reads no clock.
//!
//! Each event is noted, and then all pods are reconciled with their sources.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use keelet_model::{Pod, PodSource, PodStatusExt};
use tokio::time::Instant;
use tracing::info;

use super::event::{Effect, Event, Inputs};
use super::mirrors;
use super::source_pods::{PodsOfSource, SourcePods};
use super::workers::{self, Worker, WorkerState, Workers};
use crate::pod::Failure;
use crate::pod::admission::{self, AdmitResult, resize};
use crate::pod::desired_state::{DesiredState, Hold};
use crate::pod::mirror::MirrorPodChanges;
use crate::pod::relist::Relist;
use crate::pod::sources::Update;
use crate::pod::store::{Coverage, WorkerNotice};

/// The scheduler may have seen a change of the Node that our watch has yet to bring. A rejection waits that long.
const NODE_LAG: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct PodManager {
    sources: SourcePods,
    workers: Workers,
    /// The pods that the last relist found and that have no worker.
    unmanaged: Relist,
    /// What the last relist found of each pod, keyed by UID. A difference wakes the pod's worker.
    fingerprints: BTreeMap<String, u64>,
    /// The UIDs of pods whose rejection waits for news of the Node, and until when.
    deferred_rejections: BTreeMap<String, Instant>,
    /// The mirror pods from the offline cache, which count until the API server has answered.
    cached_mirrors: Vec<Arc<Pod>>,
    last_resize_turn: u64,
    /// The effects of the event that is being handled.
    effects: Vec<Effect>,
}

impl PodManager {
    /// `found` is what the node has at the start.
    pub fn new(found: Relist) -> Self {
        Self { unmanaged: found, ..Self::default() }
    }

    pub fn handle(&mut self, event: Event, inputs: &Inputs, now: Instant) -> Vec<Effect> {
        match event {
            Event::InputsChanged => {}
            Event::Source(update) => self.take_update(update, inputs),
            Event::Relisted(relist) => self.take_relist(relist),
            Event::Worker(notice) => self.take_notice(notice),
        }
        self.follow_sources();
        self.adopt_orphans();
        self.release_resources(inputs);
        self.admit_new_pods(inputs, now);
        self.resize_pods(inputs);
        self.release_held_pods(inputs);
        self.match_mirrors();
        self.effects.extend(self.workers.values_mut().filter_map(Worker::take_change).map(Effect::UpdateWorker));
        self.effects.push(Effect::SetCoverage(self.coverage()));
        self.effects.push(Effect::SetQosRequests(workers::qos_requests(&self.workers)));
        std::mem::take(&mut self.effects)
    }

    /// When the machine needs an event even if nothing changes.
    pub fn next_timer(&self) -> Option<Instant> {
        self.deferred_rejections.values().min().copied()
    }

    fn take_update(&mut self, update: Update, inputs: &Inputs) {
        match update {
            Update::All { source, pods, unreadable } => {
                let pods = pods.into_iter().map(|pod| (pod.meta.uid.clone(), self.with_known_spec(pod))).collect();
                *self.sources.of_mut(source) = PodsOfSource { pods, unreadable };
            }
            Update::Cached(pods) => {
                for (pod, reason_to_wait) in pods {
                    self.resume_from_cache(pod, reason_to_wait, inputs);
                }
            }
            Update::Applied(pod) => {
                let pod = self.with_known_spec(pod);
                self.sources.of_mut(PodSource::Api).pods.insert(pod.meta.uid.clone(), pod);
            }
            Update::Deleted(uid) => {
                let source = self.sources.of_mut(PodSource::Api);
                source.pods.remove(&uid);
                source.unreadable.remove(&uid);
            }
        }
    }

    /// A pod that has become unreadable goes on with the spec that it had, so that its deletion still reaches it.
    fn with_known_spec(&self, pod: Arc<Pod>) -> Arc<Pod> {
        match self.workers.get(&pod.meta.uid) {
            Some(worker) if pod.is_partially_read() && !worker.wanted.is_partially_read() => {
                Arc::new(worker.wanted.with_metadata_and_status_of(&pod))
            }
            _ => pod,
        }
    }

    /// Takes up a pod from the offline cache, if it was admitted before. Its source still counts as unread.
    fn resume_from_cache(&mut self, pod: Arc<Pod>, reason_to_wait: Option<String>, inputs: &Inputs) {
        let reason_to_wait = match self.unmanaged.get(&pod.meta.uid) {
            _ if pod.mirror_of().is_some() => return self.cached_mirrors.push(pod),
            _ if pod.is_partially_read() => return,
            Some(found) => reason_to_wait.filter(|_| !found.is_running),
            None if pod.status.start_time.is_some() => Some("the node has no trace of it".into()),
            None => return,
        };
        info!(%pod, objection = reason_to_wait, "taking up a pod from the offline cache");
        let state = if pod.status.is_terminal() { WorkerState::Inactive } else { WorkerState::Admitted };
        if state == WorkerState::Admitted {
            inputs.resources.restore(&pod);
        }
        self.start_worker(
            DesiredState { held: reason_to_wait.map(Hold::Unconfirmed), ..DesiredState::new(pod) },
            state,
        );
    }

    fn take_relist(&mut self, mut relist: Relist) {
        let fingerprints: BTreeMap<_, _> = relist.iter().map(|(uid, found)| (uid.clone(), found.fingerprint)).collect();
        for uid in self.workers.keys() {
            if fingerprints.get(uid) != self.fingerprints.get(uid) {
                self.effects.push(Effect::Resync(uid.clone()));
            }
            relist.remove(uid);
        }
        self.unmanaged = relist;
        self.fingerprints = fingerprints;
    }

    fn take_notice(&mut self, notice: WorkerNotice) {
        match notice {
            WorkerNotice::Evicted(uid) => {
                if let Some(worker) = self.workers.get_mut(&uid).filter(|worker| worker.holds_resources()) {
                    worker.state = WorkerState::Evicted;
                }
            }
            WorkerNotice::Stopped(uid) => {
                if let Some(worker) = self.workers.get_mut(&uid) {
                    worker.state = WorkerState::Inactive;
                }
            }
            WorkerNotice::Finished(uid) => {
                self.workers.remove(&uid);
                self.effects.push(Effect::Forget(uid));
            }
        }
    }

    /// A pod that was removed stays so. If it is wanted again, it gets a new worker after the old one has finished.
    fn follow_sources(&mut self) {
        for (uid, worker) in self.workers.iter_mut().filter(|(_, worker)| !worker.desired().removed) {
            let Some(source) = self.sources.of(worker.wanted.source) else { continue };
            match source.pods.get(uid) {
                Some(pod) => worker.wanted = pod.clone(),
                None => worker.change_desired(|desired| desired.removed = !source.unreadable.contains(uid)),
            }
        }
    }

    fn adopt_orphans(&mut self) {
        let orphans = self.unmanaged.iter().filter(|(uid, found)| self.sources.is_orphan(uid, found));
        let orphans: Vec<Pod> = orphans.map(|(uid, found)| found.clone().into_pod(uid)).collect();
        for pod in orphans {
            info!(%pod, uid = pod.meta.uid, "removing a pod that no source wants");
            self.start_worker(
                DesiredState { removed: true, ..DesiredState::new(Arc::new(pod)) },
                WorkerState::Admitted,
            );
        }
    }

    /// Whether the node or a source has this pod, or a source that has not been read could have it.
    fn may_exist(&self, uid: &str) -> bool {
        !self.sources.are_all_read()
            || self.workers.contains_key(uid)
            || self.unmanaged.contains_key(uid)
            || self.sources.contains(uid)
    }

    /// A pod without a worker keeps its CPUs and devices until no source can want it.
    fn release_resources(&self, inputs: &Inputs) {
        let is_kept = |uid: &str| self.workers.get(uid).map_or_else(|| self.may_exist(uid), Worker::holds_resources);
        inputs.resources.release_except(&is_kept);
    }

    /// Pods that already run come first, and are never rejected. Static pods follow, and then the others by age.
    fn admit_new_pods(&mut self, inputs: &Inputs, now: Instant) {
        let is_running = |pod: &Pod| self.unmanaged.get(&pod.meta.uid).is_some_and(|found| found.is_running);
        let new =
            self.sources.all().filter(|pod| pod.mirror_of().is_none() && !self.workers.contains_key(&pod.meta.uid));
        let mut new: Vec<(bool, Arc<Pod>)> = new.map(|pod| (is_running(pod), pod.clone())).collect();
        new.sort_by_key(|(is_running, pod)| (!is_running, !pod.is_static(), pod.meta.creation_timestamp));
        let deferred = std::mem::take(&mut self.deferred_rejections);
        for (is_running, pod) in new {
            // Two sources may have the same UID.
            if self.workers.contains_key(&pod.meta.uid) {
                continue;
            }
            let is_ending = pod.status.is_terminal() || pod.meta.deletion_timestamp.is_some();
            if is_running && pod.is_partially_read() && !is_ending {
                // A worker would restart the containers of an unreadable pod without their commands and volumes.
            } else if is_running {
                inputs.resources.restore(&pod);
                self.start_worker(DesiredState::new(pod), WorkerState::Admitted);
            } else if is_ending {
                self.start_worker(DesiredState::new(pod), WorkerState::Inactive);
            } else {
                let defer_until = deferred.get(&pod.meta.uid).copied().unwrap_or(now + NODE_LAG);
                self.admit(pod, inputs, Some(defer_until).filter(|until| now < *until));
            }
        }
    }

    /// With `defer_until`, a rejection that a newer Node could overturn is put off.
    fn admit(&mut self, pod: Arc<Pod>, inputs: &Inputs, defer_until: Option<Instant>) {
        let allocated = resize::as_last_allocated(&pod);
        let admitted_pods = workers::admitted_pods(&self.workers, "");
        match (admission::admit(allocated.as_ref().unwrap_or(&pod), &inputs.node, &admitted_pods), defer_until) {
            (AdmitResult::Reject { depends_on_node_object: true, .. }, Some(until)) => {
                self.deferred_rejections.insert(pod.meta.uid.clone(), until);
            }
            (AdmitResult::Reject { failure, .. }, _) => {
                let failure = Some(self.reject(&pod, failure));
                self.start_worker(DesiredState { failure, ..DesiredState::new(pod) }, WorkerState::Inactive);
            }
            (AdmitResult::Admit { after, preempt }, _) => {
                preempt.into_iter().for_each(|victim| self.preempt(victim));
                let mut desired = DesiredState::new(pod);
                if after.is_empty() {
                    desired.failure = self.allocate(&desired.pod, inputs).err();
                } else {
                    desired.held = Some(Hold::After(after));
                }
                self.start_worker(desired, WorkerState::Admitted);
            }
        }
    }

    fn allocate(&mut self, pod: &Arc<Pod>, inputs: &Inputs) -> Result<(), Failure> {
        inputs.resources.allocate(pod).map_err(|error| self.reject(pod, Failure::new(error.reason, error.message)))
    }

    /// Records the event, and returns the failure for the pod's status.
    fn reject(&mut self, pod: &Arc<Pod>, failure: Failure) -> Failure {
        let reason = failure.reason.clone();
        self.effects.push(Effect::RecordRejection { pod: pod.clone(), reason, message: failure.message.clone() });
        Failure { message: format!("Pod was rejected: {}", failure.message), ..failure }
    }

    fn preempt(&mut self, uid: String) {
        let Some(worker) = self.workers.get_mut(&uid) else { return };
        let message = "Preempted in order to admit critical pod";
        let disruption = Some("Pod was preempted by Kubelet to accommodate a critical pod.".into());
        worker.change_desired(|desired| {
            desired.failure = Some(Failure { disruption, ..Failure::new("Preempting", message) })
        });
        self.effects.push(Effect::RecordPreemption { uid, message });
    }

    /// Gives each worker the latest version of its pod, with its new sizes if they fit.
    fn resize_pods(&mut self, inputs: &Inputs) {
        let is_open = |worker: &&Worker| {
            worker.pending_resize_turn.is_some() || !Arc::ptr_eq(&worker.last_synced, &worker.wanted)
        };
        let open = self.workers.values().filter(is_open);
        let mut open: Vec<_> = open
            .map(|worker| (worker.wanted.clone(), worker.desired().pod.clone(), worker.pending_resize_turn))
            .collect();
        open.sort_by_cached_key(|(wanted, allocated, turn)| resize::retry_order(wanted, allocated, *turn));
        for (wanted, allocated, turn) in open {
            let uid = &allocated.meta.uid;
            let mut pending = None;
            if !wanted.is_static() && !resize::have_same_resources(&wanted, &allocated) {
                pending =
                    resize::admit(&wanted, &allocated, &inputs.node, &workers::admitted_pods(&self.workers, uid)).err();
            }
            let Some(worker) = self.workers.get_mut(uid) else { continue };
            let is_news = !Arc::ptr_eq(&worker.last_synced, &wanted) || pending != allocated.pending_resize;
            if pending != allocated.pending_resize || !resize::have_same_resources(&worker.last_synced, &wanted) {
                self.effects.push(Effect::CountResize {
                    before: worker.last_synced.clone(),
                    after: wanted.clone(),
                    was_pending: allocated.pending_resize.clone(),
                    pending: pending.clone(),
                });
            }
            worker.last_synced = wanted.clone();
            self.last_resize_turn += 1;
            worker.pending_resize_turn = pending.as_ref().map(|_| turn.unwrap_or(self.last_resize_turn));
            let pod = match pending {
                None => wanted,
                Some(pending) if is_news => Arc::new(resize::with_resources_of(&wanted, &allocated, pending)),
                Some(_) => continue,
            };
            worker.requests = pod.requests();
            worker.change_desired(|desired| desired.pod = pod);
        }
    }

    fn release_held_pods(&mut self, inputs: &Inputs) {
        let held = self.workers.iter().filter_map(|(uid, worker)| Some((uid.clone(), worker.desired().held.clone()?)));
        for (uid, hold) in held.collect::<Vec<_>>() {
            let is_gone = |uid: &String| self.workers.get(uid).is_none_or(|other| !other.holds_resources());
            let failure = match hold {
                Hold::After(others) if others.iter().all(is_gone) => {
                    let pod = self.workers[&uid].wanted.clone();
                    self.allocate(&pod, inputs).err()
                }
                Hold::Unconfirmed(_) if self.sources.of(PodSource::Api).is_some() => None,
                _ => continue,
            };
            let Some(worker) = self.workers.get_mut(&uid) else { continue };
            worker.change_desired(|desired| {
                desired.held = None;
                desired.failure = desired.failure.take().or(failure);
            });
        }
    }

    fn match_mirrors(&mut self) {
        let Some(from_api) = self.sources.of(PodSource::Api) else {
            mirrors::assign(&mut self.workers, &self.cached_mirrors);
            return;
        };
        let existing: Vec<_> = from_api.pods.values().filter(|pod| pod.mirror_of().is_some()).cloned().collect();
        let missing = mirrors::assign(&mut self.workers, &existing);
        let stale = mirrors::stale(&existing, &missing, |uid| self.may_exist(uid));
        self.effects.push(Effect::SetMirrors(MirrorPodChanges { missing, stale }));
    }

    fn coverage(&self) -> Coverage {
        if self.sources.are_all_read() {
            Coverage::Complete
        } else if self.unmanaged.values().any(|found| found.is_running) {
            Coverage::LacksRunningPods
        } else {
            Coverage::HasRunningPods
        }
    }

    fn start_worker(&mut self, desired: DesiredState, state: WorkerState) {
        let uid = desired.pod.meta.uid.clone();
        let found = self.unmanaged.remove(&uid);
        let is_leftover = desired.removed && found.is_some_and(|found| !found.is_running);
        let worker = Worker::new(desired, state);
        self.effects.push(Effect::StartWorker { desired: worker.desired().clone(), is_leftover });
        self.workers.insert(uid, worker);
    }
}
