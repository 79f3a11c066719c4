//! One keelet process: the state machines, with queues in place of their tasks. Dropping it is a kill.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use keelet_config::Config;
use keelet_host::machine::Machine;
use keelet_model::{NodeFacts, PODS, ResourceAmounts};
use tokio::time::Instant;

use super::runtime::FakeRuntime;
use crate::pod::desired_state::DesiredState;
use crate::pod::manager::event as manager;
use crate::pod::manager::machine::PodManager;
use crate::pod::store::WorkerNotice;
use crate::pod::worker::cleanup::{CleanupEffect, CleanupEvent, LOG_GRACE_PERIOD, PodCleanup};
use crate::pod::worker::effect::{Effect, Operation};
use crate::pod::worker::event::{Event, Inputs, Now};
use crate::pod::worker::plan::ActionKey;
use crate::pod::worker::sync::PodSync;
use crate::pod::worker_view::{Stage, WorkerView};
use crate::pod::{WaitingReason, admission};
use crate::resources::{ResourceCalculator, ResourceManagers};
use crate::volume::MountedVolumes;

/// How long each call to the runtime takes.
const LATENCY: Duration = Duration::from_millis(400);

pub struct Agent {
    manager: PodManager,
    pub manager_events: VecDeque<manager::Event>,
    pub workers: BTreeMap<String, Worker>,
}

pub struct Worker {
    desired: DesiredState,
    machine: WorkerMachine,
    pub view: WorkerView,
    events: VecDeque<Event>,
    timer: Option<Instant>,
    operations: Vec<(Instant, ActionKey, Operation)>,
    /// When the release or the removal that is under way ends.
    cleanup_step: Option<(Instant, CleanupEvent)>,
    /// The ids of the processes whose exit wakes this worker.
    watched: BTreeSet<String>,
}

enum WorkerMachine {
    Sync(Box<PodSync>),
    Cleanup(PodCleanup),
}

impl Agent {
    pub fn start(runtime: &FakeRuntime) -> Self {
        Self { manager: PodManager::new(runtime.relist()), manager_events: VecDeque::new(), workers: BTreeMap::new() }
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.workers.values().filter_map(Worker::next_timer).chain(self.manager.next_timer()).min()
    }

    /// Handles all that is due at `now`.
    pub fn run(&mut self, config: &Config, runtime: &mut FakeRuntime, random: &mut fastrand::Rng, now: Now) {
        if self.manager.next_timer().is_some_and(|timer| timer <= now.instant) {
            self.manager_events.push_back(manager::Event::InputsChanged);
        }
        loop {
            while let Some(event) = self.manager_events.pop_front() {
                self.run_manager(event, config, now);
            }
            for worker in self.workers.values_mut() {
                self.manager_events.extend(worker.run(runtime, random, now).into_iter().map(manager::Event::Worker));
            }
            if self.manager_events.is_empty() {
                return;
            }
        }
    }

    /// A kill leaves the runtime to finish some of the calls that it has been sent.
    pub fn kill(self, runtime: &mut FakeRuntime, random: &mut fastrand::Rng, now: Now) {
        for worker in self.workers.values() {
            for (_, _, operation) in &worker.operations {
                if !runtime.is_down && random.bool() {
                    runtime.carry_out(&worker.desired.pod, operation, 0, now.timestamp);
                }
            }
        }
    }

    fn run_manager(&mut self, event: manager::Event, config: &Config, now: Now) {
        let facts = NodeFacts { allocatable: ResourceAmounts([(PODS.into(), 100)].into()), ..NodeFacts::default() };
        let node =
            admission::NodeInfo { facts: &facts, config, machine: &Machine::default(), runtime: &Default::default() };
        let inputs = manager::Inputs { node, resources: &ResourceManagers::default() };
        for effect in self.manager.handle(event, &inputs, now.instant) {
            match effect {
                manager::Effect::StartWorker { desired, .. } => {
                    let uid = desired.pod.meta.uid.clone();
                    assert!(self.workers.insert(uid.clone(), Worker::new(desired)).is_none(), "{uid} has two workers");
                }
                manager::Effect::UpdateWorker(update) => {
                    let worker = self.workers.get_mut(&update.pod.meta.uid).unwrap();
                    worker.desired.merge(update);
                    worker.events.push_back(Event::InputsChanged);
                }
                manager::Effect::Resync(uid) => {
                    self.workers.get_mut(&uid).unwrap().events.push_back(Event::RuntimeChanged)
                }
                manager::Effect::Forget(uid) => drop(self.workers.remove(&uid)),
                manager::Effect::RecordRejection { pod, message, .. } => panic!("{pod} is rejected: {message}"),
                _ => {}
            }
        }
    }
}

impl Worker {
    fn new(desired: DesiredState) -> Self {
        let pod = desired.pod.clone();
        let machine = PodSync::new(pod.clone(), Arc::new(pod.status.clone()), &ResourceCalculator::default());
        Self {
            desired,
            machine: WorkerMachine::Sync(Box::new(machine)),
            view: WorkerView::default(),
            events: [Event::InputsChanged].into(),
            timer: None,
            operations: Vec::new(),
            cleanup_step: None,
            watched: BTreeSet::new(),
        }
    }

    /// It asks for no timer, and an event that changes nothing has no effect.
    pub fn is_idle(&mut self, now: Now) -> bool {
        self.next_timer().is_none() && self.handle(Event::InputsChanged, now).is_empty()
    }

    fn next_timer(&self) -> Option<Instant> {
        let ends = self.operations.iter().map(|(end, ..)| *end).chain(self.cleanup_step.map(|(end, _)| end));
        ends.chain(self.timer).min()
    }

    fn run(&mut self, runtime: &mut FakeRuntime, random: &mut fastrand::Rng, now: Now) -> Vec<WorkerNotice> {
        let uid = self.desired.pod.meta.uid.clone();
        let mut notices = Vec::new();
        self.finish_operations(runtime, random, now);
        let running = runtime.pods.get(&uid).map(|pod| pod.running()).unwrap_or_default();
        if !self.watched.is_subset(&running) {
            self.watched.retain(|id| running.contains(id));
            self.events.push_back(Event::RuntimeChanged);
        }
        if self.timer.is_some_and(|timer| timer <= now.instant) {
            self.events.push_back(Event::InputsChanged);
        }
        while let Some(event) = self.events.pop_front() {
            for effect in self.handle(event, now) {
                self.perform(effect, runtime, now);
            }
            if matches!(&self.machine, WorkerMachine::Sync(machine) if machine.is_terminated()) {
                assert_eq!(runtime.pods.get(&uid).map(|pod| pod.running()).unwrap_or_default(), BTreeSet::new());
                notices.push(WorkerNotice::Stopped(uid.clone()));
                self.machine = WorkerMachine::Cleanup(PodCleanup::Releasing);
                self.operations.clear();
                let must_remove_first = self.desired.pod.meta.deletion_timestamp.is_some() && random.bool();
                self.cleanup_step = Some((now.instant + LATENCY, CleanupEvent::Released { must_remove_first }));
            }
        }
        if self.clean_up(runtime, now) == Some(PodCleanup::Finished) {
            notices.push(WorkerNotice::Finished(uid));
        }
        notices
    }

    fn handle(&mut self, event: Event, now: Now) -> Vec<Effect> {
        let WorkerMachine::Sync(machine) = &mut self.machine else { return Vec::new() };
        let inputs = Inputs {
            desired: &self.desired,
            node_ips: &[],
            runtime_health: &Default::default(),
            volumes: &MountedVolumes::new(),
            probe_results: &BTreeMap::new(),
            volume_rejection: None,
            device_health: &BTreeMap::new(),
            reports_pod_resources: true,
            resource_calculator: &ResourceCalculator::default(),
            max_crash_back_off: Duration::from_secs(300),
        };
        let effects = machine.handle(event, &inputs, now);
        self.timer = machine.next_timer(now);
        effects
    }

    fn perform(&mut self, effect: Effect, runtime: &FakeRuntime, now: Now) {
        let WorkerMachine::Sync(machine) = &self.machine else { return };
        match effect {
            Effect::Observe if runtime.is_down => {
                self.events.push_front(Event::Observed(Err(io::Error::other("the runtime is down").into())));
            }
            Effect::Observe => {
                let observation = runtime.observe(&self.desired.pod.meta.uid, machine.observed());
                self.events.push_front(Event::Observed(Ok(observation)));
            }
            Effect::WatchExits => {
                let observed = machine.observed();
                let sandboxes = observed.sandboxes.iter().filter(|sandbox| sandbox.ready).map(|sandbox| &sandbox.id);
                let instances = observed.all_instances().filter(|instance| instance.is_alive());
                self.watched = sandboxes.chain(instances.map(|instance| &instance.id)).cloned().collect();
            }
            Effect::Run { key, operation, delay } => {
                assert!(self.operations.iter().all(|(_, other, _)| *other != key), "{key:?} is begun twice");
                self.operations.push((now.instant + delay.unwrap_or_default() + LATENCY, key, operation));
            }
            Effect::Publish(view) => self.view = view,
            _ => {}
        }
    }

    /// While the runtime is down, starts fail, and all else is tried again.
    fn finish_operations(&mut self, runtime: &mut FakeRuntime, random: &mut fastrand::Rng, now: Now) {
        for (end, key, operation) in std::mem::take(&mut self.operations) {
            let is_start = matches!(operation, Operation::RunSandbox { .. } | Operation::StartContainer(_));
            if end > now.instant {
                self.operations.push((end, key, operation));
            } else if !runtime.is_down {
                runtime.carry_out(&self.desired.pod, &operation, [0, 143][random.usize(..2)], now.timestamp);
                self.events.push_back(Event::OperationFinished(key, Ok(())));
            } else if is_start {
                let reason = WaitingReason::new("CreateContainerError", "the runtime is down");
                self.events.push_back(Event::OperationFinished(key, Err(reason)));
            } else {
                self.operations.push((now.instant + 5 * LATENCY, key, operation));
            }
        }
    }

    fn clean_up(&mut self, runtime: &mut FakeRuntime, now: Now) -> Option<PodCleanup> {
        let WorkerMachine::Cleanup(machine) = &mut self.machine else { return None };
        let uid = &self.desired.pod.meta.uid;
        let due = self.cleanup_step.take_if(|(end, _)| *end <= now.instant);
        let mut event = due.map_or(CleanupEvent::InputsChanged, |(_, event)| event);
        match event {
            CleanupEvent::Released { .. } => {
                runtime.pods.get_mut(uid).into_iter().for_each(|pod| pod.has_cgroup = false)
            }
            CleanupEvent::Removed { .. } if runtime.is_down => {
                self.cleanup_step = Some((now.instant + 5 * LATENCY, event));
                event = CleanupEvent::InputsChanged;
            }
            CleanupEvent::Removed { .. } => {
                assert!(self.desired.is_end_reported(), "{uid} is removed before its final status is reported");
                assert!(runtime.pods.remove(uid).is_none_or(|pod| !pod.has_cgroup), "{uid} leaves its cgroup");
            }
            CleanupEvent::LogsRemoved => assert!(!runtime.pods.contains_key(uid), "{uid} loses its logs first"),
            CleanupEvent::InputsChanged => {}
        }
        for effect in machine.handle(event, &self.desired, now.instant) {
            match effect {
                CleanupEffect::Remove => {
                    let removed = CleanupEvent::Removed { logs_needed_until: now.instant + LOG_GRACE_PERIOD };
                    self.cleanup_step = Some((now.instant + LATENCY, removed));
                }
                CleanupEffect::RemoveLogs => {
                    self.cleanup_step = Some((now.instant + LATENCY, CleanupEvent::LogsRemoved))
                }
                CleanupEffect::CancelRemoval => self.cleanup_step = None,
                CleanupEffect::Publish(stage) => self.view.stage = stage,
            }
        }
        self.timer = machine.next_timer();
        Some(*machine)
    }

    pub fn is_released(&self) -> bool {
        self.view.stage >= Stage::Released
    }
}
