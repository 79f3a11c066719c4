//! Feeds [`PodManager`] with events, and performs its effects.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use keelet_config::Config;
use keelet_host::machine::Machine;
use keelet_host::systemd::notify::Watchdog;
use keelet_model::NodeFacts;
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::{Instant, sleep_until};

use super::event::{Effect, Event, Inputs};
use super::machine::PodManager;
use crate::client::ApiClient;
use crate::client::events::EventRecorder;
use crate::flow_control::ConcurrencyLimiter;
use crate::pod::desired_state::DesiredState;
use crate::pod::mirror::{self, MirrorPodChanges};
use crate::pod::sources::{self, SourceInputs};
use crate::pod::store::{PodStore, WorkerChannels, WorkerNotice};
use crate::pod::worker::{WorkerFactory, WorkerLink};
use crate::pod::{admission, metrics, relist};
use crate::problems::Problem;
use crate::resources::{CgroupManager, QosRequests, ResourceManagers};
use crate::runtime::{self, Runtime};
use crate::supervisor;
use crate::watch_channel::send_if_different;

/// The removal of one leftover holds up that of the next for no longer than this.
const LEFTOVER_TURN: Duration = Duration::from_millis(250);

/// What the pod manager and the tasks that feed it use.
pub struct ManagerTask {
    pub config: Arc<Config>,
    pub machine: Arc<Machine>,
    pub node: watch::Receiver<NodeFacts>,
    pub api: ApiClient,
    /// Records events about the Node.
    pub events: EventRecorder,
    pub runtime: Runtime,
    pub runtime_health: watch::Receiver<runtime::Health>,
    pub cgroups: Arc<CgroupManager>,
    pub resource_managers: ResourceManagers,
    pub workers: Arc<WorkerFactory>,
    pub store: PodStore,
}

/// Where the effects go.
struct Outputs {
    notices: mpsc::UnboundedSender<WorkerNotice>,
    /// Makes each worker observe the runtime again. Keyed by pod UID.
    resyncs: BTreeMap<String, Arc<Notify>>,
    /// A start may find hundreds of leftovers. They go one at a time, so that Services and live pods get the CPUs.
    leftovers: ConcurrencyLimiter,
    mirrors: watch::Sender<MirrorPodChanges>,
    qos_requests: watch::Sender<QosRequests>,
}

impl ManagerTask {
    /// Runs the node's pods, for as long as keelet runs. It feeds the watchdog, so a stuck manager leads to a restart.
    pub async fn run(self, mut watchdog: Watchdog) {
        metrics::expose_counters();
        let found = relist::once(&self.config, &self.runtime).await;
        let source_inputs = SourceInputs {
            config: self.config.clone(),
            api: self.api.clone(),
            events: self.events.clone(),
            node: self.node.clone(),
            runtime: self.runtime.clone(),
        };
        let mut updates = sources::start(&Arc::new(source_inputs), &found);
        let (relist_sender, mut relists) = mpsc::channel(1);
        let (notice_sender, mut notices) = mpsc::unbounded_channel();
        let mut outputs = Outputs {
            notices: notice_sender,
            resyncs: BTreeMap::new(),
            leftovers: ConcurrencyLimiter::new(1, LEFTOVER_TURN),
            mirrors: watch::Sender::default(),
            qos_requests: watch::Sender::default(),
        };
        supervisor::spawn_vital("relist", relist::run(self.config.clone(), self.runtime.clone(), relist_sender));
        let keep_mirrors = mirror::run(self.api.clone(), self.node.clone(), outputs.mirrors.subscribe());
        supervisor::spawn_vital("mirror pods", keep_mirrors);
        let update_cgroups = update_qos_cgroups(self.cgroups.clone(), outputs.qos_requests.subscribe());
        supervisor::spawn_vital("QoS cgroups", update_cgroups);

        let mut node = self.node.clone();
        let mut manager = PodManager::new(found);
        loop {
            let event = tokio::select! {
                // A pod that has stopped gives up its resources before a new pod is judged.
                biased;
                () = watchdog.beat() => continue,
                Some(notice) = notices.recv() => Event::Worker(notice),
                Ok(()) = node.changed() => Event::InputsChanged,
                Some(relist) = relists.recv() => Event::Relisted(relist),
                Some(update) = updates.recv() => Event::Source(update),
                Some(()) = OptionFuture::from(manager.next_timer().map(sleep_until)) => Event::InputsChanged,
            };
            let finished = match &event {
                Event::Worker(WorkerNotice::Finished(uid)) => Some(uid.clone()),
                _ => None,
            };
            for effect in self.handle(&mut manager, event) {
                if let Effect::StartWorker { desired, .. } = &effect {
                    count_new_worker(desired, finished.as_deref());
                }
                self.perform(effect, &mut outputs);
            }
        }
    }

    fn handle(&self, manager: &mut PodManager, event: Event) -> Vec<Effect> {
        // Copies, because the resource managers take locks of their own while the machine holds these.
        let facts = self.node.borrow().clone();
        let runtime = self.runtime_health.borrow().clone();
        let node =
            admission::NodeInfo { facts: &facts, config: &self.config, machine: &self.machine, runtime: &runtime };
        manager.handle(event, &Inputs { node, resources: &self.resource_managers }, Instant::now())
    }

    fn perform(&self, effect: Effect, outputs: &mut Outputs) {
        match effect {
            Effect::StartWorker { desired, is_leftover } => self.start_worker(desired, is_leftover, outputs),
            Effect::UpdateWorker(update) => {
                if let Some(channels) = self.store.channels(&update.pod.meta.uid) {
                    channels.desired.send_modify(|desired| desired.merge(update));
                }
            }
            Effect::Resync(uid) => outputs.resyncs.get(&uid).into_iter().for_each(|resync| resync.notify_one()),
            Effect::Forget(uid) => {
                outputs.resyncs.remove(&uid);
                self.store.remove(&uid);
            }
            Effect::RecordRejection { pod, reason, message } => {
                metrics::ADMISSION_REJECTIONS.with(&[metrics::rejection_reason(&reason)]).inc();
                self.events.about_pod(&pod).warning(&reason, message);
            }
            Effect::CountResize { before, after, was_pending, pending } => {
                metrics::count_resize(&before, &after, was_pending.as_ref(), pending.as_ref())
            }
            Effect::RecordPreemption { uid, message } => {
                metrics::PREEMPTIONS.with(&[""]).inc();
                if let Some(channels) = self.store.channels(&uid) {
                    channels.events.warning("Preempting", message);
                }
            }
            Effect::SetMirrors(mirrors) => send_if_different(&outputs.mirrors, mirrors),
            Effect::SetCoverage(coverage) => self.store.set_coverage(coverage),
            Effect::SetQosRequests(requests) => send_if_different(&outputs.qos_requests, requests),
        }
    }

    fn start_worker(&self, desired: DesiredState, is_leftover: bool, outputs: &mut Outputs) {
        let uid = desired.pod.meta.uid.clone();
        let events = self.events.about_pod(&desired.pod);
        let desired = watch::Sender::new(desired);
        let link = WorkerLink {
            desired: desired.subscribe(),
            view: watch::Sender::default(),
            events: events.clone(),
            runtime_changed: Arc::default(),
            notices: outputs.notices.clone(),
            store_changed: self.store.changes.clone(),
        };
        self.store.add(
            &uid,
            WorkerChannels { desired, view: link.view.subscribe(), events, notices: outputs.notices.clone() },
        );
        outputs.resyncs.insert(uid, link.runtime_changed.clone());
        let timer = metrics::WORKER_START_DURATION.with(&[]).start_timer();
        let workers = self.workers.clone();
        let worker = async move {
            timer.observe_duration();
            workers.run_worker(link).await
        };
        if is_leftover {
            supervisor::spawn("pod worker", outputs.leftovers.clone().run(worker));
        } else {
            supervisor::spawn("pod worker", worker);
        }
    }
}

/// `finished` is the UID of a worker that has just ended.
fn count_new_worker(desired: &DesiredState, finished: Option<&str>) {
    let pod = &desired.pod;
    if desired.removed {
        return metrics::ORPHANS.with(&[]).inc();
    }
    metrics::CONTAINERS_PER_POD.with(&[]).observe(pod.spec.containers.len() as f64);
    if finished == Some(&pod.meta.uid) {
        metrics::RESTARTED_PODS.with(&[if pod.is_static() { "true" } else { "" }]).inc();
    }
}

async fn update_qos_cgroups(cgroups: Arc<CgroupManager>, mut requests: watch::Receiver<QosRequests>) {
    while requests.changed().await.is_ok() {
        let requested = *requests.borrow_and_update();
        Problem::CgroupsNotUpdated.set("the QoS classes", cgroups.set_qos_requests(requested).await.err());
    }
}
