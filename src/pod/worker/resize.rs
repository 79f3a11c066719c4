//! Finds what has to change so that running containers and their pod's cgroup have the sizes and CPUs that were
//! allocated.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use k8s_openapi::api::core::v1::PodStatus;
use keelet_model::{CPU, ContainerType, MEMORY, Pod, ResourceRequirements, amount};

use crate::pod::admission::resize::{as_last_actuated, with_status_resources};
use crate::pod::observed_state::{ActuatedResources, InstanceState, ObservedState};
use crate::resources::{CgroupLimits, ResourceCalculator};
use crate::runtime::cri;

/// What a pod and its containers have been given.
pub struct ResizeState {
    pod_limits: CgroupLimits,
    /// The last version of the pod whose resources have been applied in full.
    pub actuated_pod: Arc<Pod>,
    /// Each container's requests and limits, keyed by its id. This is what the status shows.
    pub actuated: HashMap<String, ResourceRequirements>,
    /// Each container's resources as CRI spells them, if the runtime reports them.
    in_runtime: HashMap<String, ActuatedResources>,
    in_progress: Option<ResizeChange>,
}

/// What has to happen before the containers have what the spec asks for.
#[derive(Default)]
pub struct ResizeNeeds {
    /// The ids of the instances whose resize policy calls for a new container.
    pub restarts: BTreeSet<String>,
    pub change: Option<ResizeChange>,
    /// False if only CPUs have to change, which is no resize.
    pub is_resize: bool,
}

#[derive(Clone)]
pub struct ResizeChange {
    /// The pod's limits, if they change: first wide enough for old and new, then the new.
    pub pod_limits: Option<[CgroupLimits; 2]>,
    pub updates: Vec<ContainerUpdate>,
}

#[derive(Clone)]
pub struct ContainerUpdate {
    pub id: String,
    pub name: String,
    pub cgroup: Option<PathBuf>,
    pub requirements: ResourceRequirements,
    pub resources: cri::LinuxContainerResources,
}

impl ResizeState {
    pub fn new(pod: &Arc<Pod>, resource_calculator: &ResourceCalculator) -> Self {
        let actuated_pod = as_last_actuated(pod).map_or_else(|| pod.clone(), Arc::new);
        let pod_limits = resource_calculator.pod(&actuated_pod);
        Self { pod_limits, actuated_pod, actuated: HashMap::new(), in_runtime: HashMap::new(), in_progress: None }
    }

    /// For a container that is not known yet, `reported` tells what it was given. Failing that, it was made from this
    /// spec.
    pub fn needs(
        &mut self,
        pod: &Arc<Pod>,
        observed: &ObservedState,
        reported: &PodStatus,
        resource_calculator: &ResourceCalculator,
    ) -> ResizeNeeds {
        let mut actuated = std::mem::take(&mut self.actuated);
        let mut in_runtime = std::mem::take(&mut self.in_runtime);
        let mut needs = ResizeNeeds::default();
        let mut updates = Vec::new();
        for (role, container) in pod.containers() {
            let Some(instance) = observed.latest(&container.name) else { continue };
            let current = actuated.remove(&instance.id).unwrap_or_else(|| {
                let status = instance.status_in(reported);
                match status.and_then(|status| status.resources.as_ref()).filter(|_| !pod.is_static()) {
                    Some(recorded) => with_status_resources(
                        &container.resources,
                        recorded.requests.as_ref(),
                        recorded.limits.as_ref(),
                    ),
                    None => container.resources.clone(),
                }
            });
            let differs = |name: &str| amounts(&current, name) != amounts(&container.resources, name);
            let is_running = matches!(instance.state, InstanceState::Running(_));
            let differs_from_spec = differs(CPU) || differs(MEMORY);
            let size = in_runtime.remove(&instance.id).or(instance.size.clone());
            // A container without a limit of its own has the pod's, and is resized with that.
            let inherits_change = |name: &str| {
                let wanted = || ActuatedResources::of(&resource_calculator.container(pod, role, container));
                pod.container_limit(container, name) != self.actuated_pod.container_limit(container, name)
                    && size.as_ref().is_some_and(|size| size.differs_in_limit(&wanted(), name))
            };
            if role != ContainerType::Init
                && [CPU, MEMORY]
                    .iter()
                    .any(|name| container.restarts_to_resize(name) && (differs(name) || inherits_change(name)))
            {
                needs.restarts.insert(instance.id.clone());
            } else if is_running {
                let resources = resource_calculator.container(pod, role, container);
                if differs_from_spec
                    || !size.as_ref().is_some_and(|size| size.satisfies(&ActuatedResources::of(&resources)))
                {
                    let id = instance.id.clone();
                    let name = instance.name.clone();
                    let cgroup = instance.cgroup.clone();
                    updates.push(ContainerUpdate {
                        id,
                        name,
                        cgroup,
                        requirements: container.resources.clone(),
                        resources,
                    });
                }
            }
            needs.is_resize |= is_running && differs_from_spec;
            self.actuated
                .insert(instance.id.clone(), if differs_from_spec { current } else { container.resources.clone() });
            self.in_runtime.extend(size.map(|size| (instance.id.clone(), size)));
        }
        let wanted = resource_calculator.pod(pod);
        if observed.sandboxes.is_empty() {
            self.pod_limits = wanted.clone();
        }
        let pod_limits = (wanted != self.pod_limits).then(|| [self.pod_limits.widened(&wanted), wanted]);
        needs.is_resize |=
            pod_limits.is_some() || (self.in_progress.as_ref().is_some_and(|change| change.pod_limits.is_some()));
        needs.change = (pod_limits.is_some() || !updates.is_empty()).then_some(ResizeChange { pod_limits, updates });
        if !needs.is_resize {
            self.actuated_pod = pod.clone();
        }
        needs
    }

    pub fn begin(&mut self, change: &ResizeChange) {
        self.in_progress = Some(change.clone());
    }

    pub fn finish(&mut self, has_succeeded: bool) {
        let Some(ResizeChange { pod_limits, updates }) = self.in_progress.take() else { return };
        match pod_limits {
            Some([_, wanted]) if has_succeeded => self.pod_limits = wanted,
            // The cgroup has either value now. No pod has zero shares, so the next try sets it whatever it aims at.
            Some([wide, _]) => self.pod_limits = CgroupLimits { cpu_shares: 0, ..wide },
            None => {}
        }
        for update in updates {
            if has_succeeded {
                self.in_runtime.insert(update.id.clone(), ActuatedResources::of(&update.resources));
                self.actuated.insert(update.id, update.requirements);
            } else {
                self.in_runtime.insert(update.id, ActuatedResources::unknown());
            }
        }
    }
}

/// The request and the limit as a cgroup gets them, so that a fraction of a byte is no reason to resize.
fn amounts(requirements: &ResourceRequirements, name: &str) -> [Option<i64>; 2] {
    [&requirements.requests, &requirements.limits].map(|list| list.get(name).map(|quantity| amount(name, quantity)))
}
