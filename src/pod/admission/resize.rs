//! Admits in-place resizes. Until a resize is admitted, the pod's worker is given the resources that were allocated
//! before.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use keelet_config::{CpuManagerPolicy, Feature, MemoryManagerPolicy, SwapBehavior};
use keelet_model::{
    CPU, Container, MEMORY, PendingResize, Pod, PodStatusExt, QosClass, ResourceAmounts, ResourceList,
    ResourceRequirements, amount,
};

use super::inputs::{AdmittedPod, NodeInfo};
use super::resource_fit::{InsufficientResource, insufficient_resources};

fn resizable(pod: &Pod) -> impl Iterator<Item = &Container> {
    pod.spec.init_containers.iter().chain(&pod.spec.containers)
}

fn resizable_mut(pod: &mut Pod) -> impl Iterator<Item = &mut Container> {
    pod.spec.init_containers.iter_mut().chain(&mut pod.spec.containers)
}

pub fn have_same_resources(a: &Pod, b: &Pod) -> bool {
    a.spec.resources == b.spec.resources
        && resizable(a).map(|one| &one.resources).eq(resizable(b).map(|one| &one.resources))
}

/// Returns the `wanted` pod with the resources of the `allocated` one, and with its resize marked as pending.
pub fn with_resources_of(wanted: &Pod, allocated: &Pod, pending: PendingResize) -> Pod {
    let mut pod = wanted.clone();
    resizable_mut(&mut pod)
        .zip(resizable(allocated))
        .for_each(|(container, old)| container.resources = old.resources.clone());
    pod.spec.resources = allocated.spec.resources.clone();
    pod.pending_resize = Some(pending);
    pod
}

/// Returns the pod with the resources that its status records, or `None` if they equal its spec's. This is how an
/// allocation outlasts a restart of keelet.
pub fn as_last_allocated(wanted: &Pod) -> Option<Pod> {
    let mut pod = wanted.clone();
    for container in resizable_mut(&mut pod) {
        let Some(status) = wanted.status.container(&container.name) else { continue };
        let Some(actual) = &status.resources else { continue };
        let requests = status.allocated_resources.as_ref().or(actual.requests.as_ref());
        container.resources = with_status_resources(&container.resources, requests, actual.limits.as_ref());
    }
    // The limits in the status are those applied. They are also the allocated ones, unless a resize is under way.
    if let Some(recorded) = recorded_pod_level_resources(wanted, wanted.status.allocated_resources.as_ref()) {
        pod.spec.resources = recorded;
    }
    let pending = wanted.status.conditions.iter().flatten().find(|condition| condition.type_ == "PodResizePending");
    pod.pending_resize = pending.map(|condition| PendingResize {
        is_infeasible: condition.reason.as_deref() == Some("Infeasible"),
        infeasible_reason: None,
        message: condition.message.clone().unwrap_or_default(),
    });
    (!have_same_resources(&pod, wanted)).then_some(pod)
}

/// Returns the pod with the resources that its cgroup was last given, or `None` if they equal its spec's.
pub fn as_last_actuated(allocated: &Pod) -> Option<Pod> {
    let mut pod = as_last_allocated(allocated);
    let requests = allocated.status.resources.as_ref().and_then(|resources| resources.requests.as_ref());
    if let Some(recorded) = recorded_pod_level_resources(allocated, requests) {
        pod.get_or_insert_with(|| allocated.clone()).spec.resources = recorded;
    }
    pod
}

/// Returns `spec.resources` with these requests and with the limits of the status, which both include the overhead.
///
/// The kubelet reads a status back from the cgroup, rounded, so it counts only if a resize may be outstanding.
fn recorded_pod_level_resources(
    pod: &Pod,
    requests: Option<&BTreeMap<String, Quantity>>,
) -> Option<ResourceRequirements> {
    let status = &pod.status;
    let may_be_resizing = status.observed_generation.is_some_and(|observed| observed < pod.meta.generation)
        || ["PodResizePending", "PodResizeInProgress"].iter().any(|condition| status.has_condition(condition));
    let limits = status.resources.as_ref().filter(|_| may_be_resizing)?.limits.as_ref();
    let overhead = ResourceAmounts::of(&pod.spec.overhead);
    let less_overhead = |list: &BTreeMap<String, Quantity>| {
        let mut net = BTreeMap::new();
        for (name, quantity) in list {
            let amount = amount(name, &quantity.0.parse().ok()?) - overhead.get(name);
            net.insert(name.clone(), Quantity(format!("{amount}{}", if name == CPU { "m" } else { "" })));
        }
        Some(net)
    };
    let [requests, limits] = [requests, limits].map(|list| list.and_then(less_overhead));
    Some(with_status_resources(&pod.spec.resources, requests.as_ref(), limits.as_ref()))
}

/// Returns `spec` with the CPU and memory of a status, the two resources that can change. A status shows them rounded
/// up, and the kubelet's status also shows a limit that only the pod as a whole has. Neither counts as a resize.
pub fn with_status_resources(
    spec: &ResourceRequirements,
    requests: Option<&BTreeMap<String, Quantity>>,
    limits: Option<&BTreeMap<String, Quantity>>,
) -> ResourceRequirements {
    let replaced = |list: &ResourceList, recorded: Option<&BTreeMap<String, Quantity>>| {
        let entries = list.iter().filter_map(|(name, wanted)| {
            if ![CPU, MEMORY].contains(&name.as_str()) {
                return Some((name.clone(), wanted.clone()));
            }
            let given = recorded?.get(name)?.0.parse().ok()?;
            Some((name.clone(), if amount(name, &given) == amount(name, wanted) { wanted.clone() } else { given }))
        });
        entries.collect()
    };
    ResourceRequirements {
        requests: replaced(&spec.requests, requests),
        limits: replaced(&spec.limits, limits),
        claims: spec.claims.clone(),
    }
}

/// The sort key of pending resizes. Pods that do not grow come first, then those of higher priority, then Guaranteed
/// ones, and then those that have waited longest. `turn` is `None` for a resize that has just come.
pub fn retry_order(wanted: &Pod, allocated: &Pod, turn: Option<u64>) -> impl Ord + use<> {
    let pending = wanted.status.conditions.iter().flatten().find(|condition| condition.type_ == "PodResizePending");
    let reported_since = pending.and_then(|condition| Some(condition.last_transition_time.as_ref()?.0));
    let grows = [CPU, MEMORY].iter().any(|name| wanted.requests().get(name) > allocated.requests().get(name));
    (
        grows,
        std::cmp::Reverse(wanted.spec.priority),
        wanted.qos() != QosClass::Guaranteed,
        turn.unwrap_or(u64::MAX),
        reported_since,
    )
}

/// Admits the resize from `allocated` to `wanted`, or says why it is deferred or infeasible.
pub fn admit(wanted: &Pod, allocated: &Pod, node: &NodeInfo, others: &[AdmittedPod]) -> Result<(), PendingResize> {
    let infeasible =
        |reason, message: String| Err(PendingResize { is_infeasible: true, infeasible_reason: Some(reason), message });
    let changed = |name| {
        let pairs = resizable(wanted).zip(resizable(allocated));
        pairs
            .filter(move |(new, old)| new.resources.requested().get(name) != old.resources.requested().get(name))
            .map(|(new, _)| new)
    };
    if node.config.kubelet.cpu_manager_policy == CpuManagerPolicy::Static
        && wanted.qos() == QosClass::Guaranteed
        && changed(CPU).next().is_some()
    {
        return infeasible(
            "guaranteed_pod_cpu_manager_static_policy",
            "Resize is infeasible for Guaranteed Pods alongside CPU Manager policy \"static\"".into(),
        );
    }
    if node.config.kubelet.memory_manager_policy == MemoryManagerPolicy::Static
        && wanted.qos() == QosClass::Guaranteed
        && changed(MEMORY).next().is_some()
    {
        return infeasible(
            "guaranteed_pod_memory_manager_static_policy",
            "Resize is infeasible for Guaranteed Pods alongside Memory Manager policy \"Static\"".into(),
        );
    }
    if wanted.spec.resources != allocated.spec.resources
        && node.config.is_turned_off(Feature::InPlacePodLevelResourcesVerticalScaling)
    {
        return infeasible("feature_gate_disabled", "InPlacePodLevelResourcesVerticalScaling is disabled".into());
    }
    let may_swap = node.config.kubelet.memory_swap.swap_behavior == SwapBehavior::LimitedSwap
        && wanted.qos() == QosClass::Burstable;
    if may_swap && changed(MEMORY).any(|container| !container.restarts_to_resize(MEMORY)) {
        return infeasible("swap_limitation", "In-place resize of containers with swap is not supported.".into());
    }
    // A node that has become smaller must not keep a pod from shrinking.
    let first_insufficient = |others: &[&AdmittedPod]| {
        insufficient_resources(wanted, node.facts, others)
            .into_iter()
            .find(|one| one.requested > allocated.requests().get(&one.resource) && one.resource != keelet_model::PODS)
    };
    if let Some(insufficient) = first_insufficient(&[]) {
        let InsufficientResource { resource, requested, capacity, .. } = insufficient;
        return infeasible(
            "insufficient_node_allocatable",
            format!("Node didn't have enough capacity: {resource}, requested: {requested}, capacity: {capacity}"),
        );
    }
    let insufficient = first_insufficient(&others.iter().collect::<Vec<_>>());
    insufficient.map_or(Ok(()), |insufficient| {
        Err(PendingResize { is_infeasible: false, infeasible_reason: None, message: insufficient.failure().message })
    })
}
