//! Follows a pod's first start, for its metric and for `keelet explain`.

use k8s_openapi::api::core::v1::PodStatus;
use keelet_model::PodStatusExt;
use tokio::time::Instant;

use super::effect::Effect;
use crate::pod::restart_policy::SyncPhase;

/// A pod that had a sandbox before keelet started is never timed.
#[derive(Default)]
pub struct Startup {
    /// When the start began, until the pod runs.
    began: Option<Instant>,
    awaits_containers: bool,
    awaits_readiness: bool,
}

impl Startup {
    pub fn begin(&mut self, now: Instant) -> Effect {
        *self = Self { began: Some(now), awaits_containers: true, awaits_readiness: true };
        Effect::StartupBegan
    }

    pub fn update(&mut self, status: &PodStatus, phase: SyncPhase, now: Instant, effects: &mut Vec<Effect>) {
        if let Some(began) = self.began.filter(|_| status.phase.as_deref() == Some("Running")) {
            self.began = None;
            effects.push(Effect::StartupTook(now - began));
        }
        let mut states = status.container_statuses.iter().flatten().map(|container| container.state.as_ref());
        if self.awaits_containers
            && self.began.is_none()
            && states.all(|state| state.is_some_and(|state| state.waiting.is_none()))
        {
            self.awaits_containers = false;
            effects.push(Effect::ContainersStarted(Box::new(status.clone())));
        }
        if self.awaits_readiness && (status.has_condition("Ready") || phase > SyncPhase::Active) {
            self.awaits_readiness = false;
            effects.push(Effect::StartupEnded);
        }
    }
}
