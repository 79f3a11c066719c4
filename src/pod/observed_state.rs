//! What the runtime has of one pod: its sandboxes, and the instances of its containers.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerState, ContainerStatus, PodStatus};
use keelet_model::{CPU, Container, Pod, PodStatusExt};

use super::worker_view::{RunningContainer, RunningProcesses};
use crate::runtime::{cri, labels};

/// A container's status shows its latest instance and the one before.
pub const INSTANCES_KEPT: usize = 2;

/// One reading of the runtime and of the pod's markers.
#[derive(Default)]
pub struct Observation {
    /// Sorted newest first.
    pub sandboxes: Vec<Sandbox>,
    pub instances: Vec<Instance>,
    pub markers: Markers,
}

/// What keelet has begun with a container, which the runtime cannot tell. Of several, the greatest counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Marker {
    /// Its postStart hook has not finished.
    PostStart,
    /// It has to stop.
    Stop,
    /// It has to stop, and then to start again whatever its exit code.
    Restart,
    /// It belongs to the time before a restart of all containers, so the pod is initialized again.
    Reset,
}

/// Keyed by container id.
pub type Markers = BTreeMap<String, Marker>;

/// The part of a container's resources that can change while it runs.
#[derive(Clone, Debug, PartialEq)]
pub struct ActuatedResources {
    shares: i64,
    quota: i64,
    memory: i64,
    cpus: String,
}

impl ActuatedResources {
    pub fn of(resources: &cri::LinuxContainerResources) -> Self {
        let shares = resources.cpu_shares;
        let quota = resources.cpu_quota.max(0);
        let memory = resources.memory_limit_in_bytes;
        Self { shares, quota, memory, cpus: resources.cpuset_cpus.clone() }
    }

    /// For a container whose update has failed halfway. No container has zero shares, so this satisfies nothing.
    pub fn unknown() -> Self {
        Self { shares: 0, quota: 0, memory: 0, cpus: String::new() }
    }

    /// Whether the two have different limits on `cpu`, or else on memory.
    pub fn differs_in_limit(&self, other: &Self, resource: &str) -> bool {
        if resource == CPU { self.quota != other.quota } else { self.memory != other.memory }
    }

    /// An empty set of CPUs in `wanted` leaves the container's cpuset unchanged, and so matches any.
    pub fn satisfies(&self, wanted: &Self) -> bool {
        *wanted == Self { cpus: if wanted.cpus.is_empty() { String::new() } else { self.cpus.clone() }, ..self.clone() }
    }
}

#[derive(Clone, Debug, Default)]
pub struct ObservedState {
    /// Sorted newest first.
    pub sandboxes: Vec<Sandbox>,
    /// Keyed by container name, each list newest first.
    pub instances: BTreeMap<String, Vec<Instance>>,
}

#[derive(Clone, Debug, Default)]
pub struct Sandbox {
    pub id: String,
    pub attempt: u32,
    pub handler: String,
    pub ready: bool,
    /// Set once we have stopped it. Until then, even a dead sandbox may hold its address.
    pub stopped: bool,
    pub host_network: bool,
    pub ips: Vec<IpAddr>,
    pub created_at: Timestamp,
    pub pid: Option<i32>,
    pub cgroup: Option<PathBuf>,
}

/// One container in the runtime: one attempt at a container of the spec.
#[derive(Clone, Debug, Default)]
pub struct Instance {
    pub id: String,
    pub name: String,
    pub sandbox_id: String,
    pub attempt: u32,
    pub state: InstanceState,
    /// Set if the runtime no longer has it, and only keelet or the pod's status remembers it. Otherwise a container
    /// that has run could be taken for one that has yet to.
    pub removed: bool,
    /// Set if its start was cut short before its process could run. It counts as only created, but cannot be resumed.
    pub start_was_aborted: bool,
    pub marker: Option<Marker>,
    pub hash: Option<String>,
    /// How long the next instance has to wait after this one's end.
    pub back_off: Duration,
    pub created_at: Timestamp,
    pub image: String,
    pub image_ref: String,
    pub user: Option<cri::LinuxContainerUser>,
    pub pid: Option<i32>,
    pub cgroup: Option<PathBuf>,
    /// The resources that the runtime reported when the instance was first seen in its present state.
    pub size: Option<ActuatedResources>,
    /// Its preStop hook and ports, for when its spec is gone.
    pub pre_stop_spec: Option<Box<Container>>,
    /// Its log and its termination message, which go when it does.
    pub files: Vec<PathBuf>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum InstanceState {
    #[default]
    Created,
    Running(Timestamp),
    Exited(Exit),
    /// The runtime has lost track of it, so it may be running.
    Unknown,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Exit {
    pub code: i32,
    pub reason: String,
    pub message: String,
    pub started_at: Option<Timestamp>,
    pub finished_at: Option<Timestamp>,
}

impl Exit {
    /// The exit of a container that the runtime lost before keelet saw it end.
    pub fn unseen() -> Self {
        let message = "The container could not be located when the pod was terminated".into();
        Self { code: 137, reason: "ContainerStatusUnknown".into(), message, ..Self::default() }
    }
}

impl Instance {
    pub fn is_alive(&self) -> bool {
        matches!(self.state, InstanceState::Running(_) | InstanceState::Unknown)
    }

    pub fn exit(&self) -> Option<&Exit> {
        if let InstanceState::Exited(exit) = &self.state { Some(exit) } else { None }
    }

    pub fn has_succeeded(&self) -> bool {
        !self.is_replaced() && self.exit().is_some_and(|exit| exit.code == 0 && exit.reason != "OOMKilled")
    }

    /// Whether keelet stops it in order to start it again. Its exit code then says nothing about its work.
    pub fn is_replaced(&self) -> bool {
        self.marker >= Some(Marker::Restart)
    }

    pub fn is_reset(&self) -> bool {
        self.marker == Some(Marker::Reset)
    }

    pub fn awaits_post_start(&self) -> bool {
        matches!(self.state, InstanceState::Running(_)) && self.marker == Some(Marker::PostStart)
    }

    /// False until its process has begun and its postStart hook has returned.
    pub fn has_started(&self) -> bool {
        self.state != InstanceState::Created && !self.awaits_post_start()
    }

    /// What a pod's status says of this very instance. `None` if it tells of another instance of the container.
    pub fn status_in<'a>(&self, pod_status: &'a PodStatus) -> Option<&'a ContainerStatus> {
        let status = pod_status.container(&self.name)?;
        status.container_id.as_ref()?.ends_with(&self.id).then_some(status)
    }

    /// Whether the spec has changed in a way that calls for a new container.
    pub fn is_outdated(&self, container: &Container) -> bool {
        self.hash.as_ref().is_some_and(|hash| *hash != labels::container_hash(&container.name, &container.image))
    }

    /// Whether the state that the runtime lists is still the one that is known.
    pub fn is_in(&self, state: cri::ContainerState) -> bool {
        matches!(
            (&self.state, state),
            (InstanceState::Created, cri::ContainerState::ContainerCreated)
                | (InstanceState::Running(_), cri::ContainerState::ContainerRunning)
                // A runtime that loses track of a container does not bring it back to life.
                | (InstanceState::Exited(_), cri::ContainerState::ContainerExited | cri::ContainerState::ContainerUnknown)
        )
    }
}

impl ObservedState {
    /// The instances that a status tells of, which the runtime may have lost by now.
    pub fn from_status(status: &PodStatus) -> Self {
        let mut observed = Self::default();
        for container in status.containers() {
            let instance = |state: &Option<ContainerState>, attempt: i32| {
                let (id, state) = match state.as_ref()? {
                    ContainerState { running: Some(_), .. } => {
                        (container.container_id.as_ref()?, InstanceState::Unknown)
                    }
                    ContainerState { terminated: Some(ended), .. } => {
                        let [reason, message] =
                            [&ended.reason, &ended.message].map(|text| text.clone().unwrap_or_default());
                        let [started_at, finished_at] =
                            [&ended.started_at, &ended.finished_at].map(|time| time.as_ref().map(|time| time.0));
                        (
                            ended.container_id.as_ref()?,
                            InstanceState::Exited(Exit {
                                code: ended.exit_code,
                                reason,
                                message,
                                started_at,
                                finished_at,
                            }),
                        )
                    }
                    _ => return None,
                };
                let id = id.rsplit("://").next()?.to_owned();
                let name = container.name.clone();
                let attempt = attempt.try_into().ok()?;
                let image = container.image.clone();
                let image_ref = container.image_id.clone();
                Some(Instance { id, name, attempt, state, removed: true, image, image_ref, ..Instance::default() })
            };
            let current = instance(&container.state, container.restart_count);
            let before = instance(&container.last_state, container.restart_count - i32::from(current.is_some()));
            observed.instances.insert(container.name.clone(), current.into_iter().chain(before).collect());
        }
        observed
    }

    pub fn instances_of(&self, name: &str) -> &[Instance] {
        self.instances.get(name).map_or(&[], Vec::as_slice)
    }

    pub fn latest(&self, name: &str) -> Option<&Instance> {
        self.instances_of(name).first()
    }

    pub fn all_instances(&self) -> impl Iterator<Item = &Instance> {
        self.instances.values().flatten()
    }

    pub fn running_processes(&self, sandbox_image: &str) -> RunningProcesses {
        let sandbox =
            self.sandboxes.iter().find(|sandbox| sandbox.ready && !sandbox.stopped).map(|sandbox| RunningContainer {
                id: sandbox.id.clone(),
                image: sandbox_image.into(),
                started_at: sandbox.created_at,
                pid: sandbox.pid,
                cgroup: sandbox.cgroup.clone(),
                ..RunningContainer::default()
            });
        let running = self.instances.values().filter_map(|instances| instances.first()).filter_map(|instance| {
            let (InstanceState::Running(started_at), Instance { name, id, image, pid, cgroup, files, .. }) =
                (instance.state.clone(), instance.clone())
            else {
                return None;
            };
            Some(RunningContainer { name, id, image, started_at, pid, cgroup, log: files.into_iter().next()? })
        });
        let exited = self.all_instances().filter(|instance| instance.exit().is_some() && !instance.removed).count();
        let mut containers: Vec<RunningContainer> = running.collect();
        containers.shrink_to_fit();
        RunningProcesses { sandbox, containers, exited }
    }

    /// The sandbox in which containers may start: the newest, if it alone is ready and has the network that it should.
    pub fn usable_sandbox(&self, pod: &Pod) -> Option<&Sandbox> {
        let (newest, older) = self.sandboxes.split_first()?;
        let has_network =
            newest.host_network == pod.spec.host_network && (newest.host_network || !newest.ips.is_empty());
        (newest.ready && !newest.stopped && has_network && older.iter().all(|sandbox| !sandbox.ready)).then_some(newest)
    }

    /// Takes a new observation, and remembers the instances that the runtime has lost since the last.
    ///
    /// The containers named in `starting` stay as they were, because they do not count as started before their
    /// postStart hook has returned.
    pub fn update(&mut self, observation: Observation, starting: &[String]) {
        let Observation { sandboxes, mut instances, markers } = observation;
        instances.retain(|instance| !starting.contains(&instance.name));
        for known in self.all_instances() {
            if starting.contains(&known.name) {
                instances.push(known.clone());
            } else if known.state != InstanceState::Created && instances.iter().all(|listed| listed.id != known.id) {
                let exit = known.exit().cloned().unwrap_or_else(Exit::unseen);
                instances.push(Instance { state: InstanceState::Exited(exit), removed: true, ..known.clone() });
            }
        }
        instances.sort_by_key(|instance| std::cmp::Reverse((instance.attempt, instance.created_at)));
        let mut next = Self { sandboxes, instances: BTreeMap::new() };
        for mut instance in instances {
            // This process knows of its own stops even if their markers could not be written.
            let known = self.all_instances().find(|known| known.id == instance.id && known.is_replaced());
            instance.marker = known.and_then(|known| known.marker).max(markers.get(&instance.id).copied());
            let of_name = next.instances.entry(instance.name.clone()).or_default();
            if !instance.removed || of_name.len() < INSTANCES_KEPT {
                of_name.push(instance);
            }
        }
        next.sandboxes.shrink_to_fit();
        next.instances.values_mut().for_each(Vec::shrink_to_fit);
        *self = next;
    }
}
