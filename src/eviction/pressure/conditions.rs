//! The pressure that the Node's conditions report, and that a configuration on trial is judged by.

use keelet_config::EvictionSignal;

/// The MemoryPressure, DiskPressure and PIDPressure conditions, by the thresholds of the last-known-good configuration.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Pressure {
    pub memory: bool,
    pub disk: bool,
    pub pids: bool,
    /// A signal that meets a threshold of the configuration on trial, while its resource is otherwise under no
    /// pressure.
    pub signal_met_on_trial: Option<EvictionSignal>,
    /// Whether any signal meets a threshold of the active configuration, be that on trial or not.
    pub is_active_threshold_met: bool,
}
