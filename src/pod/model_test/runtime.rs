//! A container runtime in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use jiff::Timestamp;
use keelet_model::{Pod, PodSource, RestartPolicy};

use crate::pod::observed_state::{Exit, Instance, InstanceState, Marker, Markers, Observation, ObservedState, Sandbox};
use crate::pod::relist::{Relist, RuntimePod};
use crate::pod::worker::effect::Operation;
use crate::pod::worker::plan::is_replaced_after;

/// What the node has of one pod.
#[derive(Default)]
pub struct PodOnNode {
    pub sandboxes: Vec<Sandbox>,
    pub instances: Vec<Instance>,
    pub has_cgroup: bool,
    markers: Markers,
}

#[derive(Default)]
pub struct FakeRuntime {
    pub is_down: bool,
    pub pods: BTreeMap<String, PodOnNode>,
    /// The pod UID and the name of each container that has ever started.
    started: BTreeSet<(String, String)>,
    last_id: u32,
}

impl PodOnNode {
    pub fn exit(&mut self, id: &str, code: i32, now: Timestamp) {
        for instance in self.instances.iter_mut().filter(|instance| instance.id == id && instance.is_alive()) {
            instance.state = InstanceState::Exited(Exit { code, finished_at: Some(now), ..Exit::default() });
        }
    }

    /// The ids of the sandboxes and containers that run.
    pub fn running(&self) -> BTreeSet<String> {
        let sandboxes = self.sandboxes.iter().filter(|sandbox| sandbox.ready).map(|sandbox| sandbox.id.clone());
        let instances = self.instances.iter().filter(|instance| instance.is_alive());
        sandboxes.chain(instances.map(|instance| instance.id.clone())).collect()
    }
}

impl FakeRuntime {
    pub fn observe(&self, uid: &str, known: &ObservedState) -> Observation {
        let Some(pod) = self.pods.get(uid) else { return Observation::default() };
        // The runtime does not tell whether a sandbox has been stopped, or has only died.
        let was_stopped = |id: &str| known.sandboxes.iter().any(|sandbox| sandbox.id == id && sandbox.stopped);
        let sandboxes =
            pod.sandboxes.iter().map(|sandbox| Sandbox { stopped: was_stopped(&sandbox.id), ..sandbox.clone() });
        Observation { sandboxes: sandboxes.collect(), instances: pod.instances.clone(), markers: pod.markers.clone() }
    }

    pub fn relist(&self) -> Relist {
        let found = self.pods.iter().map(|(uid, pod)| {
            let mut hasher = DefaultHasher::new();
            (pod.running(), pod.sandboxes.len(), pod.instances.len()).hash(&mut hasher);
            let mut found = RuntimePod::default();
            found.source = Some(PodSource::Api);
            found.is_running = pod.sandboxes.iter().any(|sandbox| sandbox.ready);
            found.fingerprint = hasher.finish();
            (uid.clone(), found)
        });
        found.collect()
    }

    /// A container that is stopped exits with `stop_code`.
    pub fn carry_out(&mut self, pod: &Pod, operation: &Operation, stop_code: i32, now: Timestamp) {
        self.last_id += 1;
        let id = format!("id{}x", self.last_id);
        let uid = &pod.meta.uid;
        let on_node = self.pods.entry(uid.clone()).or_default();
        match operation {
            Operation::RunSandbox { attempt, .. } => {
                assert_eq!(on_node.running(), BTreeSet::new(), "{uid} gets a sandbox beside what runs");
                on_node.has_cgroup = true;
                let sandbox = Sandbox { id, attempt: *attempt, ready: true, host_network: true, ..Sandbox::default() };
                on_node.sandboxes.insert(0, sandbox);
            }
            Operation::StopSandbox { id } => {
                on_node
                    .sandboxes
                    .iter_mut()
                    .filter(|sandbox| sandbox.id == *id)
                    .for_each(|sandbox| sandbox.ready = false);
            }
            Operation::RemoveSandbox { id } => on_node.sandboxes.retain(|sandbox| sandbox.id != *id),
            Operation::StartContainer(request) => {
                let name = &request.start.name;
                let is_running = on_node.instances.iter().any(|other| other.name == *name && other.is_alive());
                assert!(!is_running, "{name} of {uid} runs twice at once");
                let is_first = self.started.insert((uid.clone(), name.clone()));
                assert!(is_first || pod.spec.restart_policy != RestartPolicy::Never, "{name} of {uid} runs again");
                on_node.instances.push(Instance {
                    id,
                    name: name.clone(),
                    sandbox_id: request.sandbox.id.clone(),
                    attempt: request.start.attempt.unwrap_or(0),
                    state: InstanceState::Running(now),
                    back_off: request.start.back_off,
                    created_at: now,
                    ..Instance::default()
                });
            }
            Operation::StopContainer { instance, reason, .. } => {
                if is_replaced_after(pod, &instance.name, *reason) {
                    on_node.markers.insert(instance.id.clone(), Marker::Restart);
                }
                on_node.exit(&instance.id, stop_code, now);
            }
            Operation::RemoveContainer(instance) => {
                assert!(!on_node.running().contains(&instance.id), "a running container of {uid} is removed");
                on_node.instances.retain(|other| other.id != instance.id);
            }
            Operation::Reset { ids } => on_node.markers.extend(ids.iter().map(|id| (id.clone(), Marker::Reset))),
            Operation::Resize(_) => {}
        }
    }
}
