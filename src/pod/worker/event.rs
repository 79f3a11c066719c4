//! What a worker's state machine is told.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::plan::ActionKey;
use crate::pod::WaitingReason;
use crate::pod::desired_state::DesiredState;
use crate::pod::observed_state::Observation;
use crate::pod::probe::ProbeResults;
use crate::resources::DeviceHealth;
use crate::resources::ResourceCalculator;
use crate::runtime;
use crate::volume::MountedVolumes;

pub enum Event {
    /// One of the [`Inputs`] has changed, or the time has come that the machine asked for.
    InputsChanged,
    /// A process has exited, or a relist has found a difference.
    RuntimeChanged,
    /// A ConfigMap or a Secret that the pod refers to has changed.
    ObjectsChanged,
    Observed(Result<Observation, ObserveError>),
    OperationFinished(ActionKey, Result<(), WaitingReason>),
}

#[derive(Debug, thiserror::Error)]
pub enum ObserveError {
    #[error(transparent)]
    Runtime(#[from] runtime::Error),
    #[error(transparent)]
    Markers(#[from] io::Error),
}

/// The current values of all that others own. They come with each event, so no decision rests on an older one.
pub struct Inputs<'a> {
    pub desired: &'a DesiredState,
    pub node_ips: &'a [IpAddr],
    pub runtime_health: &'a runtime::Health,
    pub volumes: &'a MountedVolumes,
    /// Keyed by container id.
    pub probe_results: &'a BTreeMap<String, ProbeResults>,
    /// Set if a volume can never be attached to this node.
    pub volume_rejection: Option<&'a str>,
    pub device_health: &'a DeviceHealth,
    /// Whether the status shows the resources of the pod as a whole.
    pub reports_pod_resources: bool,
    pub resource_calculator: &'a ResourceCalculator,
    pub max_crash_back_off: Duration,
}

/// The time on both clocks. Timers use the monotonic one; the runtime and the API tell the time of day.
#[derive(Clone, Copy)]
pub struct Now {
    pub instant: Instant,
    pub timestamp: Timestamp,
}
