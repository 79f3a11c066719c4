//! A pod's status, as a pure function of what its worker knows.

mod conditions;
mod containers;
mod transitions;
#[cfg(test)]
pub mod validation;

use std::collections::BTreeMap;
use std::net::IpAddr;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{HostIP, PodIP, PodStatus};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use keelet_model::{Container, Pod, RestartPolicy, Role, one_of_each_family};

pub use self::conditions::OWNED_CONDITIONS;
pub use self::transitions::next_step;
use super::observed_state::{Instance, ObservedState};
use super::probe::ProbeStatus;
use super::restart_policy::SyncPhase;
use super::{Failure, WaitingReason};
use crate::runtime;

pub struct Facts<'a> {
    pub pod: &'a Pod,
    pub observed: &'a ObservedState,
    /// Of running containers, by id.
    pub probe_status: &'a BTreeMap<String, ProbeStatus>,
    /// By container name.
    pub(super) waiting_reasons: &'a BTreeMap<&'a str, &'a WaitingReason>,
    /// What containers have been given, by id.
    pub given: &'a BTreeMap<String, keelet_model::Requirements>,
    /// Set while a resize is being carried out, with what stands in its way.
    pub(super) resizing: Option<Option<&'a WaitingReason>>,
    pub sync_phase: SyncPhase,
    pub is_removed: bool,
    pub(super) failure: Option<&'a Failure>,
    pub pod_ips: &'a [IpAddr],
    pub node_ips: &'a [IpAddr],
    pub runtime: &'a runtime::Health,
    /// Our own last status, for its times.
    pub previous: &'a PodStatus,
    /// The API server's, for the conditions that others set.
    pub reported: &'a PodStatus,
    pub now: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Pending,
    Running,
    Succeeded,
    Failed,
}

pub fn compute(facts: &Facts) -> PodStatus {
    let is_stopped = facts.sync_phase == SyncPhase::Terminated;
    // A final phase frees the pod's resources for the scheduler, so it waits until nothing runs.
    let phase = facts.outcome().filter(|_| is_stopped).unwrap_or_else(|| facts.phase_so_far());
    let failure = facts.failure.filter(|_| is_stopped);
    let status = PodStatus {
        phase: Some(format!("{phase:?}")),
        reason: failure.map(|failure| failure.reason.clone()),
        message: failure.map(|failure| failure.message.clone()),
        start_time: facts.previous.start_time.clone().or(Some(time(facts.now))),
        // The API server forbids a change of its own verdict.
        qos_class: facts.reported.qos_class.clone().or_else(|| Some(format!("{:?}", facts.pod.qos()))),
        observed_generation: facts.generation(),
        ..PodStatus::default()
    };
    let was_refused =
        failure.is_some() && facts.previous.start_time.is_none() && facts.observed.all_instances().next().is_none();
    if was_refused {
        return status;
    }
    let listed = |wanted: fn(Role) -> bool| {
        facts
            .pod
            .containers()
            .filter(|(role, _)| wanted(*role))
            .map(|(role, one)| containers::status(facts, role, one))
            .collect()
    };
    let by_name = |mut list: Vec<k8s_openapi::api::core::v1::ContainerStatus>| {
        list.sort_by(|a, b| a.name.cmp(&b.name));
        list
    };
    let node_ips = valid_ips(facts.node_ips);
    let pod_ips = valid_ips(facts.pod_ips);
    PodStatus {
        init_container_statuses: unless_empty(listed(|role| matches!(role, Role::Init | Role::Sidecar))),
        container_statuses: unless_empty(by_name(listed(|role| role == Role::Main))),
        ephemeral_container_statuses: unless_empty(by_name(listed(|role| role == Role::Ephemeral))),
        conditions: Some(conditions::all(facts)),
        host_ip: node_ips.first().map(ToString::to_string),
        host_ips: unless_empty(node_ips.iter().map(|ip| HostIP { ip: ip.to_string() }).collect()),
        pod_ip: pod_ips.first().map(ToString::to_string),
        pod_ips: unless_empty(pod_ips.iter().map(|ip| PodIP { ip: ip.to_string() }).collect()),
        ..status
    }
}

impl Facts<'_> {
    /// The final phase, as soon as it is certain. A static pod that is only being removed has none.
    fn outcome(&self) -> Option<Phase> {
        let latest = || self.pod.spec.containers.iter().map(|container| self.observed.latest(&container.name));
        let may_return =
            self.pod.is_static() && self.is_removed && self.pod.spec.restart_policy == RestartPolicy::Always;
        if self.failure.is_some() {
            Some(Phase::Failed)
        } else if self.sync_phase == SyncPhase::Active || may_return || latest().flatten().any(Instance::is_alive) {
            None
        } else if latest().all(|instance| instance.and_then(Instance::exit).is_some_and(|exit| exit.code == 0)) {
            Some(Phase::Succeeded)
        } else {
            Some(Phase::Failed)
        }
    }

    /// Pending until every main container has run once, and no longer.
    fn phase_so_far(&self) -> Phase {
        if self.pod.spec.containers.iter().all(|container| self.has_run(container)) {
            Phase::Running
        } else {
            Phase::Pending
        }
    }

    fn has_run(&self, container: &Container) -> bool {
        self.observed.instances_of(&container.name).iter().any(Instance::has_started)
    }

    fn probe_status_of(&self, container: &Container) -> ProbeStatus {
        self.observed
            .latest(&container.name)
            .and_then(|instance| self.probe_status.get(&instance.id))
            .copied()
            .unwrap_or_default()
    }

    /// The init containers that the main ones still wait for.
    fn incomplete_init(&self) -> Vec<&str> {
        let is_incomplete = |(role, container): &(Role, &Container)| match role {
            Role::Init => !self.observed.latest(&container.name).is_some_and(Instance::has_succeeded),
            Role::Sidecar => !self.probe_status_of(container).started,
            Role::Main | Role::Ephemeral => false,
        };
        let is_past_init = self.pod.spec.containers.iter().any(|container| self.has_run(container));
        self.pod
            .containers()
            .filter(|one| !is_past_init && is_incomplete(one))
            .map(|(_, container)| container.name.as_str())
            .collect()
    }

    fn generation(&self) -> Option<i64> {
        Some(self.pod.meta.generation).filter(|generation| *generation > 0)
    }
}

/// The API server takes one address of each family, and counts `::ffff:10.0.0.1` as IPv4.
fn valid_ips(ips: &[IpAddr]) -> Vec<IpAddr> {
    let ips: Vec<IpAddr> = ips.iter().map(IpAddr::to_canonical).collect();
    one_of_each_family(&ips, ips.first())
}

/// In whole seconds, as the API server stores it.
fn time(instant: Timestamp) -> Time {
    Time(Timestamp::from_second(instant.as_second()).unwrap_or_default())
}

fn unless_empty<T>(list: Vec<T>) -> Option<Vec<T>> {
    (!list.is_empty()).then_some(list)
}
