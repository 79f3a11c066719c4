//! Finds what has to change so that running containers and their pod's cgroup have the sizes and CPUs that were allocated.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use k8s_openapi::api::core::v1::PodStatus;
use keelet_model::{CPU, ContainerType, MEMORY, Pod, PodStatusExt, ResourceRequirements, amount};

use crate::pod::admission::resize::{as_last_allocated, with_status_resources};
use crate::pod::observed_state::{ActuatedResources, InstanceState, ObservedState};
use crate::resources::{CgroupLimits, ResourceCalculator};
use crate::runtime::cri;

/// What a pod and its containers have been given.
pub struct ResizeState {
    of_pod: CgroupLimits,
    /// Each container's requests and limits, keyed by its id. This is what the status shows.
    pub given: BTreeMap<String, ResourceRequirements>,
    /// Each container's resources as CRI spells them, if the runtime reports them.
    actual: BTreeMap<String, ActuatedResources>,
    underway: Option<ResizeChange>,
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
    pub of_pod: Option<[CgroupLimits; 2]>,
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
    pub fn new(pod: &Pod, resource_calculator: &ResourceCalculator) -> Self {
        let of_pod = resource_calculator.pod(as_last_allocated(pod).as_ref().unwrap_or(pod));
        Self { of_pod, given: BTreeMap::new(), actual: BTreeMap::new(), underway: None }
    }

    /// For a container that is not known yet, `reported` tells what it was given. Failing that, it was made from this spec.
    pub fn needs(
        &mut self,
        pod: &Pod,
        observed: &ObservedState,
        reported: &PodStatus,
        resource_calculator: &ResourceCalculator,
    ) -> ResizeNeeds {
        let mut given = std::mem::take(&mut self.given);
        let mut actual = std::mem::take(&mut self.actual);
        let mut needs = ResizeNeeds::default();
        let mut updates = Vec::new();
        for (role, container) in pod.containers() {
            let Some(instance) = observed.latest(&container.name) else { continue };
            let has = given.remove(&instance.id).unwrap_or_else(|| {
                let status = reported
                    .container(&instance.name)
                    .filter(|status| status.container_id.as_ref().is_some_and(|id| id.ends_with(&instance.id)));
                match status.and_then(|status| status.resources.as_ref()).filter(|_| !pod.is_static()) {
                    Some(told) => {
                        with_status_resources(&container.resources, told.requests.as_ref(), told.limits.as_ref())
                    }
                    None => container.resources.clone(),
                }
            });
            let differs = |name: &str| amounts(&has, name) != amounts(&container.resources, name);
            let is_running = matches!(instance.state, InstanceState::Running(_));
            let is_outgrown = differs(CPU) || differs(MEMORY);
            let size = actual.remove(&instance.id).or(instance.size.clone());
            if role != ContainerType::Init
                && [CPU, MEMORY].iter().any(|name| differs(name) && container.restarts_to_resize(name))
            {
                needs.restarts.insert(instance.id.clone());
            } else if is_running {
                let resources = resource_calculator.container(pod, role, container);
                if is_outgrown || !size.as_ref().is_some_and(|size| size.satisfies(&ActuatedResources::of(&resources)))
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
            needs.is_resize |= is_running && is_outgrown;
            self.given.insert(instance.id.clone(), if is_outgrown { has } else { container.resources.clone() });
            self.actual.extend(size.map(|size| (instance.id.clone(), size)));
        }
        let wanted = resource_calculator.pod(pod);
        if observed.sandboxes.is_empty() {
            self.of_pod = wanted.clone();
        }
        let of_pod = (wanted != self.of_pod).then(|| [self.of_pod.widened(&wanted), wanted]);
        needs.is_resize |= of_pod.is_some() || (self.underway.as_ref().is_some_and(|change| change.of_pod.is_some()));
        needs.change = (of_pod.is_some() || !updates.is_empty()).then_some(ResizeChange { of_pod, updates });
        needs
    }

    pub fn begin(&mut self, change: &ResizeChange) {
        self.underway = Some(change.clone());
    }

    pub fn finish(&mut self, has_succeeded: bool) {
        let Some(ResizeChange { of_pod, updates }) = self.underway.take() else { return };
        match of_pod {
            Some([_, wanted]) if has_succeeded => self.of_pod = wanted,
            // The cgroup has either value now. No pod has zero shares, so the next try sets it whatever it aims at.
            Some([wide, _]) => self.of_pod = CgroupLimits { cpu_shares: 0, ..wide },
            None => {}
        }
        for update in updates {
            if has_succeeded {
                self.actual.insert(update.id.clone(), ActuatedResources::of(&update.resources));
                self.given.insert(update.id, update.requirements);
            } else {
                self.actual.insert(update.id, ActuatedResources::unknown());
            }
        }
    }
}

/// The request and the limit as a cgroup gets them, so that a fraction of a byte is no reason to resize.
fn amounts(requirements: &ResourceRequirements, name: &str) -> [Option<i64>; 2] {
    [&requirements.requests, &requirements.limits].map(|list| list.get(name).map(|quantity| amount(name, quantity)))
}
