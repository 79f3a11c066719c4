//! Brings running containers and their pod's cgroup to the sizes that were allocated, and onto their CPUs.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use k8s_openapi::api::core::v1::PodStatus;
use keelet_host::blocking;
use keelet_model::{CPU, MEMORY, Pod, Requirements, Role, StatusExt, amount};

use super::act::Job;
use super::observe::{Observed, RunState};
use crate::pod::WaitingReason;
use crate::pod::admission::resize::{as_last_allocated, with_recorded};
use crate::resources::{Limits, ResourceCalculator};
use crate::runtime::wire;

/// The part of a container's resources that can change while it runs.
#[derive(Clone, Debug, PartialEq)]
pub struct Size {
    shares: i64,
    quota: i64,
    memory: i64,
    cpus: String,
}

impl Size {
    pub fn of(resources: &wire::Resources) -> Self {
        let shares = resources.cpu_shares;
        let quota = resources.cpu_quota.max(0);
        let memory = resources.memory_limit;
        Self { shares, quota, memory, cpus: resources.cpus.clone() }
    }

    /// No CPUs stands for whichever it has.
    fn satisfies(&self, wanted: &Self) -> bool {
        *wanted == Self { cpus: if wanted.cpus.is_empty() { String::new() } else { self.cpus.clone() }, ..self.clone() }
    }
}

/// What a pod and its containers have been given.
pub struct Sizes {
    of_pod: Limits,
    /// By container id, in the spec's terms. This is what the status shows.
    pub given: BTreeMap<String, Requirements>,
    /// The same in the runtime's terms, where it tells.
    actual: BTreeMap<String, Size>,
    underway: Option<Change>,
}

/// What stands between that and the spec.
#[derive(Default)]
pub struct Needs {
    /// The runs, by id, whose resize policy calls for a new container.
    pub restarts: BTreeSet<String>,
    pub change: Option<Change>,
    /// False if only CPUs have to change, which is no resize.
    pub is_resize: bool,
}

#[derive(Clone)]
pub struct Change {
    /// The pod's limits, if they change: first wide enough for old and new, then the new.
    pub of_pod: Option<[Limits; 2]>,
    updates: Vec<Update>,
}

#[derive(Clone)]
struct Update {
    id: String,
    name: String,
    cgroup: Option<PathBuf>,
    requirements: Requirements,
    resources: wire::Resources,
}

impl Sizes {
    pub fn new(pod: &Pod, resource_calculator: &ResourceCalculator) -> Self {
        let of_pod = resource_calculator.pod(as_last_allocated(pod).as_ref().unwrap_or(pod));
        Self { of_pod, given: BTreeMap::new(), actual: BTreeMap::new(), underway: None }
    }

    /// Of a container that is new to it, `reported` tells what it was given. Failing that, it was made from this spec.
    pub fn needs(
        &mut self,
        pod: &Pod,
        observed: &Observed,
        reported: &PodStatus,
        resource_calculator: &ResourceCalculator,
    ) -> Needs {
        let mut given = std::mem::take(&mut self.given);
        let mut actual = std::mem::take(&mut self.actual);
        let mut needs = Needs::default();
        let mut updates = Vec::new();
        for (role, container) in pod.containers() {
            let Some(run) = observed.latest(&container.name) else { continue };
            let has = given.remove(&run.id).unwrap_or_else(|| {
                let status = reported
                    .container(&run.name)
                    .filter(|status| status.container_id.as_ref().is_some_and(|id| id.ends_with(&run.id)));
                match status.and_then(|status| status.resources.as_ref()).filter(|_| !pod.is_static()) {
                    Some(told) => with_recorded(&container.resources, told.requests.as_ref(), told.limits.as_ref()),
                    None => container.resources.clone(),
                }
            });
            let differs = |name: &str| amounts(&has, name) != amounts(&container.resources, name);
            let is_running = matches!(run.state, RunState::Running(_));
            let is_outgrown = differs(CPU) || differs(MEMORY);
            let size = actual.remove(&run.id).or(run.size.clone());
            if role != Role::Init
                && [CPU, MEMORY].iter().any(|name| differs(name) && container.restarts_to_resize(name))
            {
                needs.restarts.insert(run.id.clone());
            } else if is_running {
                let resources = resource_calculator.container(pod, role, container);
                if is_outgrown || !size.as_ref().is_some_and(|size| size.satisfies(&Size::of(&resources))) {
                    let id = run.id.clone();
                    let name = run.name.clone();
                    let cgroup = run.cgroup.clone();
                    updates.push(Update { id, name, cgroup, requirements: container.resources.clone(), resources });
                }
            }
            needs.is_resize |= is_running && is_outgrown;
            self.given.insert(run.id.clone(), if is_outgrown { has } else { container.resources.clone() });
            self.actual.extend(size.map(|size| (run.id.clone(), size)));
        }
        let wanted = resource_calculator.pod(pod);
        if observed.sandboxes.is_empty() {
            self.of_pod = wanted.clone();
        }
        let of_pod = (wanted != self.of_pod).then(|| [self.of_pod.widened(&wanted), wanted]);
        needs.is_resize |= of_pod.is_some() || (self.underway.as_ref().is_some_and(|change| change.of_pod.is_some()));
        needs.change = (of_pod.is_some() || !updates.is_empty()).then_some(Change { of_pod, updates });
        needs
    }

    pub fn begin(&mut self, change: &Change) {
        self.underway = Some(change.clone());
    }

    pub fn finish(&mut self, has_succeeded: bool) {
        let Some(Change { of_pod, updates }) = self.underway.take() else { return };
        match of_pod {
            Some([_, wanted]) if has_succeeded => self.of_pod = wanted,
            // Somewhere between the two. Shares that no pod has make the next try set it, whatever it aims at.
            Some([wide, _]) => self.of_pod = Limits { cpu_shares: 0, ..wide },
            None => {}
        }
        for update in updates {
            if has_succeeded {
                self.actual.insert(update.id.clone(), Size::of(&update.resources));
                self.given.insert(update.id, update.requirements);
            } else {
                self.actual.insert(update.id, Size { shares: 0, ..Size::of(&update.resources) });
            }
        }
    }
}

/// The request and the limit as a cgroup gets them, so that a fraction of a byte is no reason to resize.
fn amounts(requirements: &Requirements, name: &str) -> [Option<i64>; 2] {
    [&requirements.requests, &requirements.limits].map(|list| list.get(name).map(|quantity| amount(name, quantity)))
}

impl Job {
    pub async fn resize(&self, change: Change) -> Result<(), WaitingReason> {
        self.try_resize(change).await.map_err(|problem| WaitingReason::new("Error", problem))
    }

    async fn try_resize(&self, Change { of_pod, updates }: Change) -> Result<(), String> {
        let shared = &self.shared;
        let pod = &self.pod;
        let set = async |limits| shared.cgroups.create_for(pod, limits).await.map_err(|error| error.to_string());
        shared.cpus.save().await.map_err(|error| error.to_string())?;
        if let Some([wide, _]) = &of_pod {
            set(wide.clone()).await?;
        }
        for update in updates {
            let limit = Some(update.resources.memory_limit).filter(|limit| *limit > 0);
            self.check_fit(format!("container {:?}", update.name), update.cgroup, limit).await?;
            shared.runtime.update_container(&update.id, update.resources).await.map_err(|error| error.to_string())?;
        }
        let Some([_, wanted]) = of_pod else { return Ok(()) };
        self.check_fit("the pod".into(), Some(shared.cgroups.path_of(pod)), wanted.memory).await?;
        set(wanted).await
    }

    /// The kernel would kill to get below a new memory limit.
    async fn check_fit(&self, what: String, cgroup: Option<PathBuf>, limit: Option<i64>) -> Result<(), String> {
        let (cgroups, Some(cgroup), Some(limit)) = (self.shared.cgroups.clone(), cgroup, limit) else { return Ok(()) };
        let (old, memory) =
            blocking(move || (cgroups.gauge(&cgroup).memory_limit(), cgroups.gauge(&cgroup).memory())).await;
        match memory.map(|memory| memory.working_set).filter(|used| *used >= limit && old.is_none_or(|old| limit < old))
        {
            Some(used) => Err(format!("cannot lower the memory limit of {what} to {limit} bytes, as it uses {used}")),
            None => Ok(()),
        }
    }
}
