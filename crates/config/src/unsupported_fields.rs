//! The fields of the KubeletConfiguration that keelet reads but does not act on. Their defaults cause no warning.

/// keelet does not start if one of these is changed, because the change promises isolation or trust that keelet would
/// not give.
pub const REFUSED: &[&str] = &["qosReserved", "runOnce"];

/// A change to one of these is accepted with a warning.
pub const IGNORED: &[&str] = &[
    "configMapAndSecretChangeDetectionStrategy",
    "containerLogMonitorInterval",
    "contentType",
    "cpuManagerReconcilePeriod",
    "enableContentionProfiling",
    "hairpinMode",
    "iptablesDropBit",
    "iptablesMasqueradeBit",
    "kubeletCgroups",
    "logging.options.json.splitStream",
    "logging.options.text.splitStream",
    "logging.vmodule",
    "showHiddenMetricsForVersion",
    "streamingConnectionIdleTimeout",
    "systemCgroups",
];
