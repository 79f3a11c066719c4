//! Whether a pod may have the new sizes that its spec asks for. Until it may, its worker is given the old ones.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use keelet_config::{CpuPolicy, SwapBehavior};
use keelet_model::{
    CPU, Container, MEMORY, PendingResize, Pod, QosClass, Requirements, ResourceList, StatusExt, amount,
};

use super::{Node, Resident, shortages};

fn sized(pod: &Pod) -> impl Iterator<Item = &Container> {
    pod.spec.init_containers.iter().chain(&pod.spec.containers)
}

fn sized_mut(pod: &mut Pod) -> impl Iterator<Item = &mut Container> {
    pod.spec.init_containers.iter_mut().chain(&mut pod.spec.containers)
}

pub fn have_same_sizes(a: &Pod, b: &Pod) -> bool {
    sized(a).map(|one| &one.resources).eq(sized(b).map(|one| &one.resources))
}

pub fn with_sizes_of(wanted: &Pod, allocated: &Pod, pending: PendingResize) -> Pod {
    let mut pod = wanted.clone();
    sized_mut(&mut pod).zip(sized(allocated)).for_each(|(container, old)| container.resources = old.resources.clone());
    pod.pending_resize = Some(pending);
    pod
}

/// The pod with the sizes that its status records, unless they are its spec's. So they outlast a restart of keelet.
pub fn as_last_allocated(wanted: &Pod) -> Option<Pod> {
    let mut pod = wanted.clone();
    for container in sized_mut(&mut pod) {
        let Some(status) = wanted.status.container(&container.name) else { continue };
        let Some(actual) = &status.resources else { continue };
        let requests = status.allocated_resources.as_ref().or(actual.requests.as_ref());
        container.resources = with_recorded(&container.resources, requests, actual.limits.as_ref());
    }
    let pending = wanted.status.conditions.iter().flatten().find(|condition| condition.type_ == "PodResizePending");
    pod.pending_resize = pending.map(|condition| PendingResize {
        is_infeasible: condition.reason.as_deref() == Some("Infeasible"),
        message: condition.message.clone().unwrap_or_default(),
    });
    (!have_same_sizes(&pod, wanted)).then_some(pod)
}

/// With the CPU and memory of a status, the two resources that can change. A status shows them rounded up, and the
/// kubelet's also shows a limit that only the pod as a whole has. Neither is a resize.
pub fn with_recorded(
    spec: &Requirements,
    requests: Option<&BTreeMap<String, Quantity>>,
    limits: Option<&BTreeMap<String, Quantity>>,
) -> Requirements {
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
    Requirements { requests: replaced(&spec.requests, requests), limits: replaced(&spec.limits, limits) }
}

/// Pods that give something back come first, then those of higher priority, then Guaranteed ones.
pub fn urgency(wanted: &Pod, allocated: &Pod) -> impl Ord + use<> {
    let grows = [CPU, MEMORY].iter().any(|name| wanted.requests().get(name) > allocated.requests().get(name));
    (grows, std::cmp::Reverse(wanted.spec.priority), wanted.qos() != QosClass::Guaranteed)
}

pub fn judge(wanted: &Pod, allocated: &Pod, node: &Node, others: &[Resident]) -> Result<(), PendingResize> {
    let infeasible = |message: String| Err(PendingResize { is_infeasible: true, message });
    let changed = |name| {
        let pairs = sized(wanted).zip(sized(allocated));
        pairs
            .filter(move |(new, old)| new.resources.requested().get(name) != old.resources.requested().get(name))
            .map(|(new, _)| new)
    };
    if node.config.cpu_manager_policy == CpuPolicy::Static
        && wanted.qos() == QosClass::Guaranteed
        && changed(CPU).next().is_some()
    {
        return infeasible("Resize is infeasible for Guaranteed Pods alongside CPU Manager policy \"static\"".into());
    }
    let may_swap =
        node.config.memory_swap.swap_behavior == SwapBehavior::LimitedSwap && wanted.qos() == QosClass::Burstable;
    if may_swap && changed(MEMORY).any(|container| !container.restarts_to_resize(MEMORY)) {
        return infeasible("In-place resize of containers with swap is not supported.".into());
    }
    // A node that has become smaller must not keep a pod from shrinking.
    let first_shortage = |others: &[&Resident]| {
        shortages(wanted, node.facts, others)
            .into_iter()
            .find(|one| one.requested > allocated.requests().get(&one.resource) && one.resource != keelet_model::PODS)
    };
    if let Some(short) = first_shortage(&[]) {
        let resource = short.resource;
        let requested = short.requested;
        let capacity = short.capacity;
        return infeasible(format!(
            "Node didn't have enough capacity: {resource}, requested: {requested}, capacity: {capacity}"
        ));
    }
    let short = first_shortage(&others.iter().collect::<Vec<_>>());
    short.map_or(Ok(()), |short| Err(PendingResize { is_infeasible: false, message: short.failure().message }))
}
