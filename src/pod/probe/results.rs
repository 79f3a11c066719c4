//! What a container's probes have found, and what follows from that for its status.

use k8s_openapi::api::core::v1::ContainerStatus;
use keelet_model::{Container, Probe};

/// The variants' names appear in events and metrics.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ProbeKind {
    Startup,
    Liveness,
    Readiness,
}

impl ProbeKind {
    pub const ALL: [Self; 3] = [Self::Startup, Self::Liveness, Self::Readiness];

    pub fn of(self, container: &Container) -> Option<&Probe> {
        match self {
            Self::Startup => container.startup_probe.as_deref(),
            Self::Liveness => container.liveness_probe.as_deref(),
            Self::Readiness => container.readiness_probe.as_deref(),
        }
    }
}

/// The result of each of a container's probes, which is `None` until the probe has reached a threshold.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ProbeResults {
    pub started: Option<bool>,
    pub alive: Option<bool>,
    pub ready: Option<bool>,
}

/// Whether a running container counts as started and as ready. The pod's conditions are made of these.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ProbeStatus {
    pub started: bool,
    pub ready: bool,
    /// The probe whose failure calls for stopping the container.
    pub failed: Option<ProbeKind>,
}

impl ProbeStatus {
    /// Until a probe has a result, the status that the API server has `reported` for this same instance holds. So a
    /// restart of keelet changes no condition.
    pub fn new(container: &Container, results: ProbeResults, reported: Option<&ContainerStatus>) -> Self {
        let had_started =
            container.startup_probe.is_none() || reported.is_some_and(|status| status.started == Some(true));
        let was_ready = container.readiness_probe.is_none() || reported.is_some_and(|status| status.ready);
        let started = results.started.unwrap_or(had_started);
        let failed = match results {
            ProbeResults { started: Some(false), .. } => Some(ProbeKind::Startup),
            ProbeResults { alive: Some(false), .. } => Some(ProbeKind::Liveness),
            _ => None,
        };
        Self { started, ready: started && results.ready.unwrap_or(was_ready), failed }
    }
}
