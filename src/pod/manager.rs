//! The one task that knows all pods. It admits them, gives each a worker, and finds orphans. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use keelet_host::systemd::notify::Watchdog;
use keelet_model::{Amounts, CPU, Pod, QosClass, Source, StatusExt};
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tracing::{info, warn};

use super::admission::{Resident, Verdict, resize};
use super::mirror::Mirrors;
use super::relist::{Survey, Trace};
use super::sources::Update;
use super::store::Coverage;
use super::worker::{Audience, DesiredState, Handle, Hold};
use super::{Failure, PodStore, Shared, admission, mirror, relist, sources, worker};
use crate::flow_control::Queue;
use crate::supervisor;

/// The scheduler may have seen a change of the Node that our watch has yet to bring. A refusal waits that long.
const NODE_LAG: Duration = Duration::from_secs(1);
const SWEEP_TURN: Duration = Duration::from_millis(250);

/// Runs the node's pods, for as long as keelet does.
pub async fn run(shared: Arc<Shared>, directory: PodStore, mut watchdog: Watchdog) {
    let survey = relist::take(&shared).await;
    let mut updates = sources::start(&shared, &survey);
    let (survey_sender, mut surveys) = mpsc::channel(1);
    supervisor::spawn_vital("relist", relist::repeat(shared.clone(), survey_sender));
    let mut node = shared.node.clone();
    let mut manager = Manager::new(shared, directory, survey);
    loop {
        let next_doubt = manager.doubted.values().min().copied();
        tokio::select! {
            () = watchdog.beat() => continue,
            Some(update) = updates.recv() => manager.take_update(update),
            Some(survey) = surveys.recv() => manager.take_survey(survey),
            Some(Ok(uid)) = manager.workers.join_next() => manager.forget(&uid),
            () = manager.pod_stopped.notified() => {}
            Ok(()) = node.changed() => {}
            () = sleep_until(next_doubt.unwrap_or_else(Instant::now)), if next_doubt.is_some() => {}
        }
        manager.reconcile();
    }
}

/// What a source has said. A source that has not been read has no entry, and none of its pods is stopped.
#[derive(Default)]
struct Wanted {
    pods: BTreeMap<String, Arc<Pod>>,
    /// The UIDs or manifests that it has but could not read.
    unreadable: BTreeSet<String>,
}

struct Entry {
    worker: Handle,
    /// As its source has it. The worker's differs while a resize is pending.
    wanted: Arc<Pod>,
    /// The version that the worker has been given, and whether with other sizes.
    told: (Arc<Pod>, bool),
    requests: Amounts,
    qos: QosClass,
    /// False for pods that were refused, or had ended before.
    admitted: bool,
}

impl Entry {
    fn holds_resources(&self) -> bool {
        self.admitted && !self.worker.has_stopped()
    }
}

struct Manager {
    shared: Arc<Shared>,
    directory: PodStore,
    wanted: BTreeMap<Source, Wanted>,
    entries: BTreeMap<String, Entry>,
    /// Pods that the node shows and no worker looks after.
    strays: Survey,
    fingerprints: BTreeMap<String, u64>,
    /// Pods whose refusal waits for news of the Node, and until when.
    doubted: BTreeMap<String, Instant>,
    workers: JoinSet<String>,
    /// For the workers of orphans that do not run. A start may find hundreds, and has Services and pods to see to.
    sweepers: Queue,
    pod_stopped: Arc<Notify>,
    mirrors: watch::Sender<Mirrors>,
    /// From the offline cache.
    recalled_mirrors: Vec<Arc<Pod>>,
    burstable_cpu: watch::Sender<i64>,
}

impl Manager {
    fn new(shared: Arc<Shared>, directory: PodStore, strays: Survey) -> Self {
        let mirrors = watch::Sender::default();
        let burstable_cpu = watch::Sender::default();
        supervisor::spawn_vital("mirror pods", mirror::keep(shared.clone(), mirrors.subscribe()));
        supervisor::spawn_vital("Burstable CPU weight", weigh_burstable(shared.clone(), burstable_cpu.subscribe()));
        Self {
            shared,
            directory,
            wanted: BTreeMap::new(),
            entries: BTreeMap::new(),
            strays,
            fingerprints: BTreeMap::new(),
            doubted: BTreeMap::new(),
            workers: JoinSet::new(),
            sweepers: Queue::new(1, SWEEP_TURN),
            pod_stopped: Arc::default(),
            mirrors,
            recalled_mirrors: Vec::new(),
            burstable_cpu,
        }
    }

    fn take_update(&mut self, update: Update) {
        match update {
            Update::All { source, pods, unreadable } => {
                let pods = pods.into_iter().map(|pod| (pod.meta.uid.clone(), self.completed(pod))).collect();
                self.wanted.insert(source, Wanted { pods, unreadable });
            }
            Update::Recalled(pods) => pods.into_iter().for_each(|(pod, objection)| self.resume(pod, objection)),
            Update::Applied(pod) => {
                let pod = self.completed(pod);
                self.wanted.entry(Source::Api).or_default().pods.insert(pod.meta.uid.clone(), pod);
            }
            Update::Deleted(uid) => {
                let wanted = self.wanted.entry(Source::Api).or_default();
                wanted.pods.remove(&uid);
                wanted.unreadable.remove(&uid);
            }
        }
    }

    /// A pod that has become unreadable goes on with the spec that it had, so that its deletion still reaches it.
    fn completed(&self, pod: Arc<Pod>) -> Arc<Pod> {
        match self.entries.get(&pod.meta.uid) {
            Some(entry) if pod.is_outline() && !entry.wanted.is_outline() => Arc::new(entry.wanted.with_news_of(&pod)),
            _ => pod,
        }
    }

    /// Takes up a pod from the offline cache, if it was admitted before. Its source still counts as unread.
    fn resume(&mut self, pod: Arc<Pod>, objection: Option<String>) {
        let objection = match self.strays.get(&pod.meta.uid) {
            _ if pod.mirror_of().is_some() => return self.recalled_mirrors.push(pod),
            _ if pod.is_outline() => return,
            Some(trace) => objection.filter(|_| !trace.is_running),
            None if pod.status.start_time.is_some() => Some("the node has no trace of it".into()),
            None => return,
        };
        let is_live = !pod.status.is_terminal();
        info!(%pod, objection, "taking up a pod from the offline cache");
        if is_live {
            self.keep_cpus(&pod);
        }
        self.start_worker(DesiredState { held: objection.map(Hold::Unconfirmed), ..DesiredState::new(pod) }, is_live);
    }

    fn take_survey(&mut self, mut survey: Survey) {
        let fingerprints: BTreeMap<_, _> = survey.iter().map(|(uid, trace)| (uid.clone(), trace.fingerprint)).collect();
        for (uid, entry) in &self.entries {
            if fingerprints.get(uid) != self.fingerprints.get(uid) {
                entry.worker.look_again();
            }
            survey.remove(uid);
        }
        self.strays = survey;
        self.fingerprints = fingerprints;
    }

    fn forget(&mut self, uid: &str) {
        self.entries.remove(uid);
        self.directory.remove(uid);
    }

    fn reconcile(&mut self) {
        self.follow_sources();
        self.adopt_orphans();
        self.free_cpus_and_devices();
        self.admit_new_pods();
        self.resize_pods();
        self.release_held_pods();
        self.match_mirrors();
        self.directory.set_coverage(self.coverage());
        let burstable =
            self.entries.values().filter(|entry| entry.qos == QosClass::Burstable && entry.holds_resources());
        let cpu = burstable.fold(0, |sum: i64, entry| sum.saturating_add(entry.requests.get(CPU)));
        self.burstable_cpu.send_if_modified(|old| std::mem::replace(old, cpu) != cpu);
    }

    /// A pod that was removed stays so. If it is wanted again, it gets a new worker after the old one.
    fn follow_sources(&mut self) {
        for (uid, entry) in self.entries.iter_mut().filter(|(_, entry)| !entry.worker.desired().removed) {
            let Some(wanted) = self.wanted.get(&entry.wanted.source) else { continue };
            match wanted.pods.get(uid) {
                Some(pod) => entry.wanted = pod.clone(),
                None => entry.worker.instruct(|desired| desired.removed = !wanted.unreadable.contains(uid)),
            }
        }
    }

    fn has_read_all(&self) -> bool {
        Source::ALL.iter().all(|source| self.wanted.contains_key(source))
    }

    fn coverage(&self) -> Coverage {
        if self.has_read_all() {
            Coverage::Complete
        } else if self.strays.values().any(|trace| trace.is_running) {
            Coverage::LacksRunningPods
        } else {
            Coverage::HasRunningPods
        }
    }

    /// What belongs to a pod that has no worker stays so until no source can want that pod.
    fn free_cpus_and_devices(&self) {
        let may_return = |uid: &str| !self.has_read_all() || self.is_known(uid);
        let is_kept = |uid: &str| self.entries.get(uid).map_or_else(|| may_return(uid), Entry::holds_resources);
        self.shared.cpus.keep_only(is_kept);
        self.shared.devices.keep_only(is_kept);
    }

    fn is_known(&self, uid: &str) -> bool {
        self.entries.contains_key(uid)
            || self.strays.contains_key(uid)
            || self.wanted.values().any(|one| one.pods.contains_key(uid))
    }

    /// Gives each worker the latest version of its pod, with its new sizes if they fit.
    fn resize_pods(&mut self) {
        let open = self.entries.iter().filter(|(_, entry)| entry.told.1 || !Arc::ptr_eq(&entry.told.0, &entry.wanted));
        let mut open: Vec<_> =
            open.map(|(uid, entry)| (uid.clone(), entry.wanted.clone(), entry.worker.desired().pod)).collect();
        open.sort_by_cached_key(|(_, wanted, allocated)| resize::urgency(wanted, allocated));
        for (uid, wanted, allocated) in open {
            let is_moot = wanted.is_static() || resize::have_same_sizes(&wanted, &allocated);
            let pending = (!is_moot)
                .then(|| self.consult(&uid, |node, others| resize::judge(&wanted, &allocated, node, others).err()))
                .flatten();
            let Some(entry) = self.entries.get_mut(&uid) else { continue };
            let is_news = !Arc::ptr_eq(&entry.told.0, &wanted) || pending != allocated.pending_resize;
            entry.told = (wanted.clone(), pending.is_some());
            let pod = match pending {
                None => wanted,
                Some(pending) if is_news => Arc::new(resize::with_sizes_of(&wanted, &allocated, pending)),
                Some(_) => continue,
            };
            entry.requests = pod.requests();
            entry.worker.instruct(|desired| desired.pod = pod);
        }
    }

    fn adopt_orphans(&mut self) {
        let orphans: Vec<String> =
            self.strays.iter().filter(|(uid, trace)| self.is_orphan(uid, trace)).map(|(uid, _)| uid.clone()).collect();
        for uid in orphans {
            let pod = self.strays.get(&uid).cloned().unwrap_or_default().into_pod(&uid);
            info!(%pod, uid, "removing a pod that no source wants");
            self.start_worker(DesiredState { removed: true, ..DesiredState::new(Arc::new(pod)) }, true);
        }
    }

    fn is_orphan(&self, uid: &str, trace: &Trace) -> bool {
        let disowns = |source: &Source| {
            self.wanted.get(source).is_some_and(|wanted| {
                // The kubelet does not record a pod's manifest, so any unreadable one could be it.
                let may_be_unreadable = match &trace.manifest {
                    Some(manifest) => wanted.unreadable.contains(manifest),
                    None => trace.source == Some(Source::File) && !wanted.unreadable.is_empty(),
                };
                !wanted.pods.contains_key(uid) && !wanted.unreadable.contains(uid) && !may_be_unreadable
            })
        };
        trace.source.as_ref().map_or_else(|| Source::ALL.iter().all(disowns), disowns)
    }

    /// Those that already run come first, and are never refused. The others follow by age.
    fn admit_new_pods(&mut self) {
        let is_running = |pod: &Pod| self.strays.get(&pod.meta.uid).is_some_and(|trace| trace.is_running);
        let wanted = self.wanted.values().flat_map(|wanted| wanted.pods.values());
        let new = wanted.filter(|pod| pod.mirror_of().is_none() && !self.entries.contains_key(&pod.meta.uid));
        let mut new: Vec<(bool, Arc<Pod>)> = new.map(|pod| (is_running(pod), pod.clone())).collect();
        new.sort_by_key(|(is_running, pod)| (!is_running, !pod.is_static(), pod.meta.creation_timestamp));
        let doubted = std::mem::take(&mut self.doubted);
        for (is_running, pod) in new {
            if self.entries.contains_key(&pod.meta.uid) {
                continue;
            }
            let is_ending = pod.status.is_terminal() || pod.meta.deletion_timestamp.is_some();
            // A worker would restart its containers without their commands and volumes.
            if is_running && pod.is_outline() && !is_ending {
                continue;
            }
            if is_running || is_ending {
                if is_running {
                    self.keep_cpus(&pod);
                }
                self.start_worker(DesiredState::new(pod), is_running);
                continue;
            }
            let patience = doubted.get(&pod.meta.uid).copied().unwrap_or_else(|| Instant::now() + NODE_LAG);
            let allocated = resize::as_last_allocated(&pod);
            match self.consult("", |node, others| admission::judge(allocated.as_ref().unwrap_or(&pod), node, others)) {
                Verdict::Refuse { rests_on_node: true, .. } if Instant::now() < patience => {
                    self.doubted.insert(pod.meta.uid.clone(), patience);
                }
                Verdict::Refuse { failure, .. } => {
                    let failure = Some(self.refusal(&pod, failure));
                    self.start_worker(DesiredState { failure, ..DesiredState::new(pod) }, false);
                }
                Verdict::Admit { after, preempt } => {
                    preempt.iter().for_each(|victim| self.preempt(victim));
                    let failure = after.is_empty().then(|| self.assign_cpus(&pod)).flatten();
                    let held = (!after.is_empty()).then_some(Hold::After(after));
                    self.start_worker(DesiredState { held, failure, ..DesiredState::new(pod) }, true);
                }
            }
        }
    }

    /// Puts a question about the node and the pods that hold resources, all but one.
    fn consult<T>(&self, except: &str, question: impl FnOnce(&admission::Node, &[Resident]) -> T) -> T {
        let residents =
            self.entries.iter().filter(|(uid, entry)| *uid != except && entry.holds_resources()).map(|(_, entry)| {
                let desired = entry.worker.desired();
                Resident {
                    is_leaving: desired.removed || desired.failure.is_some(),
                    pod: desired.pod,
                    requests: &entry.requests,
                }
            });
        let Shared { config, machine, node, runtime_health, .. } = &*self.shared;
        let node = admission::Node {
            facts: &node.borrow(),
            config: &config.kubelet,
            machine,
            runtime: &runtime_health.borrow(),
        };
        question(&node, &residents.collect::<Vec<_>>())
    }

    fn refusal(&self, pod: &Pod, failure: Failure) -> Failure {
        self.shared.events.about_pod(pod).warning(&failure.reason, &failure.message);
        Failure { message: format!("Pod was rejected: {}", failure.message), ..failure }
    }

    /// For a pod that was admitted before, and so cannot be refused.
    fn keep_cpus(&self, pod: &Pod) {
        if let Err((_, problem)) = self.shared.cpus.assign(pod) {
            warn!(%pod, problem, "a pod stays on the shared CPUs");
        }
    }

    fn assign_cpus(&self, pod: &Pod) -> Option<Failure> {
        self.shared.cpus.assign(pod).err().map(|(reason, message)| self.refusal(pod, Failure::new(reason, message)))
    }

    fn preempt(&self, uid: &str) {
        let message = "Preempted in order to admit critical pod";
        let disruption = Some("Pod was preempted by Kubelet to accommodate a critical pod.".into());
        if let Some(entry) = self.entries.get(uid) {
            entry.worker.events().warning("Preempting", message);
            entry.worker.instruct(|desired| {
                desired.failure = Some(Failure { disruption, ..Failure::new("Preempting", message) })
            });
        }
    }

    fn release_held_pods(&self) {
        let is_gone = |uid: &String| self.entries.get(uid).is_none_or(|other| !other.holds_resources());
        for entry in self.entries.values() {
            let failure = match entry.worker.desired().held {
                Some(Hold::After(others)) if others.iter().all(is_gone) => self.assign_cpus(&entry.wanted),
                Some(Hold::Unconfirmed(_)) if self.wanted.contains_key(&Source::Api) => None,
                _ => continue,
            };
            entry
                .worker
                .instruct(|desired| (desired.held, desired.failure) = (None, desired.failure.take().or(failure)));
        }
    }

    /// Tells each static pod's worker its mirror pod, and the keeper of mirror pods what there should be.
    fn match_mirrors(&self) {
        let from_api = self.wanted.get(&Source::Api);
        let existing: Vec<Arc<Pod>> = match from_api {
            Some(wanted) => wanted.pods.values().filter(|pod| pod.mirror_of().is_some()).cloned().collect(),
            None => self.recalled_mirrors.clone(),
        };
        let mut mirrors = Mirrors::default();
        for (uid, entry) in self.entries.iter().filter(|(_, entry)| entry.worker.desired().pod.is_static()) {
            entry.worker.instruct(|desired| {
                let is_own = |mirror: &&Arc<Pod>| {
                    mirror.mirror_of() == Some(uid) && mirror.full_name() == desired.pod.full_name()
                };
                desired.mirror =
                    existing.iter().find(is_own).filter(|mirror| mirror.meta.deletion_timestamp.is_none()).cloned();
                if desired.mirror.is_none() && !desired.removed && desired.held.is_none() {
                    mirrors.missing.push(desired.pod.clone());
                }
            });
        }
        if from_api.is_none() {
            return;
        }
        let is_stale = |mirror: &Arc<Pod>| {
            mirror.meta.deletion_timestamp.is_some()
                || mirrors.missing.iter().any(|pod| pod.full_name() == mirror.full_name())
                || (self.has_read_all() && !mirror.mirror_of().is_some_and(|uid| self.is_known(uid)))
        };
        mirrors.stale = existing.iter().filter(|mirror| is_stale(mirror)).cloned().collect();
        self.mirrors.send_if_modified(|old| std::mem::replace(old, mirrors.clone()) != mirrors);
    }

    fn start_worker(&mut self, mut desired: DesiredState, admitted: bool) {
        let wanted = desired.pod.clone();
        desired.pod = resize::as_last_allocated(&wanted).map_or(desired.pod, Arc::new);
        let pod = desired.pod.clone();
        let told = (wanted.clone(), !Arc::ptr_eq(&wanted, &desired.pod));
        let audience = Audience { pod_stopped: self.pod_stopped.clone(), view_changed: self.directory.changes.clone() };
        let is_litter = self.strays.remove(&pod.meta.uid).is_some_and(|trace| desired.removed && !trace.is_running);
        let (worker, task) = worker::new(self.shared.clone(), desired, audience);
        match is_litter {
            true => self.workers.spawn(self.sweepers.clone().join(task)),
            false => self.workers.spawn(task),
        };
        self.directory.add(&pod.meta.uid, worker.channels());
        self.entries.insert(
            pod.meta.uid.clone(),
            Entry { worker, wanted, told, requests: pod.requests(), qos: pod.qos(), admitted },
        );
    }
}

async fn weigh_burstable(shared: Arc<Shared>, mut milli_cpus: watch::Receiver<i64>) {
    while milli_cpus.changed().await.is_ok() {
        let requested = *milli_cpus.borrow_and_update();
        if let Err(error) = shared.cgroups.weigh_burstable(requested).await {
            warn!(%error, "cannot set the CPU weight of Burstable pods");
        }
    }
}
