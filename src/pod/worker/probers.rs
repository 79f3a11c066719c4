//! Decides which containers are probed, and turns the probes' results into each container's [`ProbeStatus`].

use std::collections::BTreeMap;
use std::net::IpAddr;

use k8s_openapi::api::core::v1::PodStatus;
use keelet_model::ContainerType;

use super::effect::Effect;
use super::event::Inputs;
use crate::pod::observed_state::{InstanceState, ObservedState};
use crate::pod::probe::{ProbeKind, ProbeResults, ProbeStatus};

/// The address that each container's prober was started with, keyed by container id.
#[derive(Default)]
pub struct Probers(BTreeMap<String, Option<IpAddr>>);

impl Probers {
    /// Returns the status of each running container, keyed by its id.
    pub fn update(
        &mut self,
        inputs: &Inputs,
        observed: &ObservedState,
        pod_ip: Option<IpAddr>,
        reported: &PodStatus,
        effects: &mut Vec<Effect>,
    ) -> BTreeMap<String, ProbeStatus> {
        let mut previous = std::mem::take(&mut self.0);
        let mut statuses = BTreeMap::new();
        for (_, container) in inputs.desired.pod.containers().filter(|(role, _)| *role != ContainerType::Ephemeral) {
            let Some(instance) = observed.latest(&container.name).filter(|instance| instance.has_started()) else {
                continue;
            };
            let InstanceState::Running(started_at) = instance.state else { continue };
            let id = &instance.id;
            let reported = instance.status_in(reported);
            let mut results = ProbeResults::default();
            if ProbeKind::ALL.iter().any(|kind| kind.of(container).is_some()) {
                // A pod on the node's network can get another address while it runs.
                if previous.remove(id) == Some(pod_ip) {
                    results = inputs.probe_results.get(id).copied().unwrap_or_default();
                } else {
                    let initial = ProbeStatus::new(container, results, reported);
                    effects.push(Effect::StartProber {
                        id: id.clone(),
                        name: container.name.clone(),
                        started_at,
                        initial,
                    });
                }
                self.0.insert(id.clone(), pod_ip);
            }
            statuses.insert(id.clone(), ProbeStatus::new(container, results, reported));
        }
        effects.extend(previous.into_keys().map(|id| Effect::StopProber { id }));
        statuses
    }
}
