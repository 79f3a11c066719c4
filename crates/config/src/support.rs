//! The fields of the KubeletConfiguration that keelet reads but does not act on. Their defaults pass in silence.

/// Another value promises isolation or trust that keelet would not give, so it stops the start.
pub const REFUSED: &[&str] = &["memoryManagerPolicy", "qosReserved", "runOnce", "topologyManagerPolicy"];

/// Another value is accepted with a warning.
pub const INERT: &[&str] = &[
    "configMapAndSecretChangeDetectionStrategy",
    "containerLogMonitorInterval",
    "contentType",
    "cpuManagerReconcilePeriod",
    "enableContentionProfiling",
    "enableSystemLogQuery",
    "hairpinMode",
    "iptablesDropBit",
    "iptablesMasqueradeBit",
    "kubeletCgroups",
    "logging.options.json.splitStream",
    "logging.options.text.splitStream",
    "logging.vmodule",
    "memoryThrottlingFactor",
    "reservedMemory",
    "showHiddenMetricsForVersion",
    "streamingConnectionIdleTimeout",
    "systemCgroups",
    "topologyManagerPolicyOptions",
    "topologyManagerScope",
    "tracing",
];
