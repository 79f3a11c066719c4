//! What a worker knows of its pod, and the phase that follows from that.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::PodStatus;
use keelet_model::{Container, ContainerType, Pod, RestartPolicy};

use crate::pod::observed_state::{Instance, ObservedState};
use crate::pod::probe::ProbeStatus;
use crate::pod::restart_policy::SyncPhase;
use crate::pod::{Failure, WaitingReason};
use crate::resources::DeviceHealth;
use crate::runtime;

/// Everything that a pod's status is computed from.
pub struct StatusInputs<'a> {
    pub pod: &'a Pod,
    pub observed: &'a ObservedState,
    /// The probe status of each running container, keyed by container id.
    pub probe_status: &'a BTreeMap<String, ProbeStatus>,
    /// Why containers are not starting, keyed by container name.
    pub waiting_reasons: &'a BTreeMap<&'a str, &'a WaitingReason>,
    /// The resources that have been applied to containers, keyed by container id.
    pub actuated_resources: &'a HashMap<String, keelet_model::ResourceRequirements>,
    /// The pod with the resources that have been applied. It is `None` if the status leaves out those of the whole pod.
    pub actuated_pod: Option<&'a Pod>,
    pub device_health: &'a DeviceHealth,
    /// It is set while a resize is being carried out, and holds the error that delays the resize, if any.
    pub resizing: Option<Option<&'a WaitingReason>>,
    pub sync_phase: SyncPhase,
    /// Whether the pod's source no longer has it.
    pub is_removed: bool,
    pub failure: Option<&'a Failure>,
    pub pod_ips: &'a [IpAddr],
    pub node_ips: &'a [IpAddr],
    pub runtime: &'a runtime::Health,
    /// The status that was computed last, whose times are kept.
    pub previous: &'a PodStatus,
    /// The status in the API server, which has the conditions that others set.
    pub reported: &'a PodStatus,
    pub now: Timestamp,
}

/// The variants' names are the API's values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Phase {
    Pending,
    Running,
    Succeeded,
    Failed,
}

impl StatusInputs<'_> {
    /// Returns the terminal phase as soon as it is certain. A static pod that is only being removed has none.
    pub(super) fn terminal_phase(&self) -> Option<Phase> {
        let latest = || self.pod.spec.containers.iter().map(|container| self.observed.latest(&container.name));
        // What a container did before a restart of all containers no longer counts.
        let has_exited_cleanly =
            |instance: &Instance| !instance.is_reset() && instance.exit().is_some_and(|exit| exit.code == 0);
        let may_return =
            self.pod.is_static() && self.is_removed && self.pod.spec.restart_policy == RestartPolicy::Always;
        if self.failure.is_some() {
            Some(Phase::Failed)
        } else if self.sync_phase == SyncPhase::Active || may_return || latest().flatten().any(Instance::is_alive) {
            None
        } else if latest().all(|instance| instance.is_some_and(has_exited_cleanly)) {
            Some(Phase::Succeeded)
        } else {
            Some(Phase::Failed)
        }
    }

    /// A pod is Pending until every main container has run once, and never returns to that phase.
    pub(super) fn active_phase(&self) -> Phase {
        if self.pod.spec.containers.iter().all(|container| self.has_run(container)) {
            Phase::Running
        } else {
            Phase::Pending
        }
    }

    fn has_run(&self, container: &Container) -> bool {
        self.observed.instances_of(&container.name).iter().any(Instance::has_started)
    }

    pub(super) fn probe_status_of(&self, container: &Container) -> ProbeStatus {
        self.observed
            .latest(&container.name)
            .and_then(|instance| self.probe_status.get(&instance.id))
            .copied()
            .unwrap_or_default()
    }

    /// The init containers that the main ones still wait for.
    pub(super) fn incomplete_init(&self) -> Vec<&str> {
        let is_incomplete = |(role, container): &(ContainerType, &Container)| match role {
            ContainerType::Init => !self.observed.latest(&container.name).is_some_and(Instance::has_succeeded),
            ContainerType::Sidecar => !self.probe_status_of(container).started,
            ContainerType::Main | ContainerType::Ephemeral => false,
        };
        let is_past_init = self.pod.spec.containers.iter().any(|container| self.has_run(container));
        self.pod
            .containers()
            .filter(|entry| !is_past_init && is_incomplete(entry))
            .map(|(_, container)| container.name.as_str())
            .collect()
    }

    pub(super) fn generation(&self) -> Option<i64> {
        Some(self.pod.meta.generation).filter(|generation| *generation > 0)
    }
}
