//! For tests: the rules by which the API server and its NodeRestriction plugin refuse a node's status update.
//! They are stated apart from the code that keeps to them.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::{ContainerStatus, PodStatus};
use keelet_model::{Pod, PodStatusExt, RestartPolicy};

/// The first rule that the update breaks.
pub fn refusal(pod: &Pod, old: &PodStatus, new: &PodStatus) -> Option<String> {
    let listed_in = |list: &Option<Vec<ContainerStatus>>, name: &str| list.iter().flatten().any(|it| it.name == name);
    let exit = |status: &ContainerStatus| Some(status.state.as_ref()?.terminated.as_ref()?.exit_code);
    for before in old.containers() {
        let Some(code) = exit(before) else { continue };
        let (_, container) = pod.container(&before.name).unwrap();
        let policy = container.restart_policy.unwrap_or(pod.spec.restart_policy);
        let by_policy = policy == RestartPolicy::Always || (policy == RestartPolicy::OnFailure && code != 0);
        let by_rule = container.restart_action(code).is_some() || pod.can_restart_all_containers();
        let may_leave = !listed_in(&old.ephemeral_container_statuses, &before.name) && (by_policy || by_rule);
        if !may_leave && new.container(&before.name).is_some_and(|after| exit(after).is_none()) {
            return Some(format!("{} leaves the terminated state", before.name));
        }
    }

    let pod_ips: Vec<&String> = new.pod_ips.iter().flatten().map(|address| &address.ip).collect();
    let host_ips: Vec<&String> = new.host_ips.iter().flatten().map(|address| &address.ip).collect();
    let users = new.containers().filter_map(|status| status.user.as_ref()?.linux.as_ref());
    let mut ids =
        users.flat_map(|user| [&user.uid, &user.gid].into_iter().chain(user.supplemental_groups.iter().flatten()));
    let generations = new.conditions.iter().flatten().map(|condition| condition.observed_generation);
    let rules = [
        ("qosClass", new.qos_class.is_none() || new.qos_class == old.qos_class),
        ("podIPs", is_one_of_each_family(&pod_ips)),
        ("hostIPs", is_one_of_each_family(&host_ips)),
        ("hostIP", host_ips.first().is_none_or(|first| new.host_ip.as_ref() == Some(*first))),
        ("user", ids.all(|id| (0..1 << 31).contains(id))),
        ("observedGeneration", generations.chain([new.observed_generation]).flatten().all(|count| count >= 0)),
        ("allocatedResourcesStatus", new.containers().all(|status| status.allocated_resources_status.is_none())),
        ("nominatedNodeName", new.nominated_node_name.is_none()),
        ("resourceClaimStatuses", new.resource_claim_statuses.is_none()),
        ("extendedResourceClaimStatus", new.extended_resource_claim_status.is_none()),
    ];
    rules.into_iter().find(|(_, holds)| !holds).map(|(field, _)| format!("{field} is invalid"))
}

fn is_one_of_each_family(ips: &[&String]) -> bool {
    let parsed: Result<Vec<IpAddr>, _> = ips.iter().map(|ip| ip.parse()).collect();
    parsed.is_ok_and(|ips| {
        let is_unmapped = ips.iter().all(|ip| ip.to_canonical() == *ip);
        is_unmapped && (ips.len() < 2 || (ips.len() == 2 && ips[0].is_ipv4() != ips[1].is_ipv4()))
    })
}
