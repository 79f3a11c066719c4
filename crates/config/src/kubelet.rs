//! The types of KubeletConfiguration v1beta1, with upstream's defaults.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::time::Duration;

use keelet_model::{Quantity, Taint};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::section::section;
use crate::{EvictionSignal, GoDuration, Threshold};

const fn seconds(count: u64) -> GoDuration {
    GoDuration::seconds(count)
}

section! {
    /// The KubeletConfiguration. Each field has the meaning that Kubernetes documents for it.
    KubeletConfig {
        // Static pods
        "staticPodPath" static_pod_path: PathBuf,
        "staticPodURL" static_pod_url: String,
        "staticPodURLHeader" static_pod_url_header: BTreeMap<String, Vec<String>>,
        "fileCheckFrequency" file_check_frequency: GoDuration = seconds(20),
        "httpCheckFrequency" http_check_frequency: GoDuration = seconds(20),

        // Listeners
        "enableServer" enable_server: bool = true,
        "address" address: IpAddr = Ipv4Addr::UNSPECIFIED.into(),
        "port" port: u16 = 10250,
        "readOnlyPort" read_only_port: u16,
        "healthzPort" healthz_port: u16 = 10248,
        "healthzBindAddress" healthz_bind_address: String = "127.0.0.1".into(),
        "tlsCertFile" tls_cert_file: PathBuf,
        "tlsPrivateKeyFile" tls_private_key_file: PathBuf,
        "tlsCipherSuites" tls_cipher_suites: Vec<String>,
        "tlsCurvePreferences" tls_curve_preferences: Option<Vec<u16>>,
        "tlsMinVersion" tls_min_version: TlsVersion,
        "rotateCertificates" rotate_certificates: bool,
        "serverTLSBootstrap" server_tls_bootstrap: bool,
        "authentication" authentication: Authentication,
        "authorization" authorization: Authorization,
        "enableDebuggingHandlers" enable_debugging_handlers: bool = true,
        "enableContentionProfiling" enable_contention_profiling: bool,
        "enableSystemLogHandler" enable_system_log_handler: bool = true,
        "enableSystemLogQuery" enable_system_log_query: bool,
        "enableProfilingHandler" enable_profiling_handler: bool = true,
        "enableDebugFlagsHandler" enable_debug_flags_handler: bool = true,
        "streamingConnectionIdleTimeout" streaming_connection_idle_timeout: GoDuration = seconds(4 * 3600),
        "showHiddenMetricsForVersion" show_hidden_metrics_for_version: String,

        // The API server and the Node
        "contentType" content_type: String = "application/vnd.kubernetes.protobuf".into(),
        "kubeAPIQPS" kube_api_qps: u32 = 50,
        "kubeAPIBurst" kube_api_burst: u32 = 100,
        "eventRecordQPS" event_record_qps: u32 = 50,
        "eventBurst" event_burst: u32 = 100,
        "configMapAndSecretChangeDetectionStrategy" change_detection_strategy: String = "Watch".into(),
        "registerNode" register_node: bool = true,
        "registerWithTaints" register_with_taints: Vec<Taint>,
        "providerID" provider_id: String,
        "nodeStatusUpdateFrequency" node_status_update_frequency: GoDuration = seconds(10),
        "nodeStatusReportFrequency" node_status_report_frequency: GoDuration = seconds(300),
        "nodeLeaseDurationSeconds" node_lease_duration_seconds: u32 = 40,
        "nodeStatusMaxImages" node_status_max_images: i32 = 50,

        // The runtime and its images
        "containerRuntimeEndpoint" container_runtime_endpoint: String = "unix:///run/containerd/containerd.sock".into(),
        "imageServiceEndpoint" image_service_endpoint: String,
        "runtimeRequestTimeout" runtime_request_timeout: GoDuration = seconds(120),
        "registryPullQPS" registry_pull_qps: u32 = 5,
        "registryBurst" registry_burst: u32 = 10,
        "serializeImagePulls" serialize_image_pulls: bool = true,
        "maxParallelImagePulls" max_parallel_image_pulls: Option<u32>,
        "imagePullCredentialsVerificationPolicy" image_pull_credentials_verification_policy: Option<VerificationPolicy>,
        "preloadedImagesVerificationAllowlist" preloaded_images_verification_allowlist: Vec<String>,
        "imageMinimumGCAge" image_minimum_gc_age: GoDuration = seconds(120),
        "imageMaximumGCAge" image_maximum_gc_age: GoDuration,
        "imageGCHighThresholdPercent" image_gc_high_threshold_percent: u32 = 85,
        "imageGCLowThresholdPercent" image_gc_low_threshold_percent: u32 = 80,

        // Pods
        "maxPods" max_pods: u32 = 110,
        "podsPerCore" pods_per_core: u32,
        "podCIDR" pod_cidr: String,
        "clusterDomain" cluster_domain: String,
        "clusterDNS" cluster_dns: Vec<IpAddr>,
        "resolvConf" resolv_conf: PathBuf = "/etc/resolv.conf".into(),
        "syncFrequency" sync_frequency: GoDuration = seconds(60),
        "allowedUnsafeSysctls" allowed_unsafe_sysctls: Vec<String>,
        "seccompDefault" seccomp_default: bool,
        "userNamespaces" user_namespaces: UserNamespaces,
        "crashLoopBackOff" crash_loop_back_off: CrashLoopBackOff,
        "podLogsDir" pod_logs_dir: PathBuf = "/var/log/pods".into(),
        "containerLogMaxSize" container_log_max_size: SizeLimit = SizeLimit(Some(Quantity::from_bytes(10 << 20))),
        "containerLogMaxFiles" container_log_max_files: u32 = 5,
        "containerLogMaxWorkers" container_log_max_workers: u32 = 1,
        "containerLogMonitorInterval" container_log_monitor_interval: GoDuration = seconds(10),

        // Volumes
        "enableControllerAttachDetach" enable_controller_attach_detach: bool = true,
        "volumePluginDir" volume_plugin_dir: PathBuf = "/usr/libexec/kubernetes/kubelet-plugins/volume/exec/".into(),
        "volumeStatsAggPeriod" volume_stats_agg_period: GoDuration = seconds(60),
        "localStorageCapacityIsolation" local_storage_capacity_isolation: bool = true,

        // Cgroups and resources
        "cgroupDriver" cgroup_driver: CgroupDriver,
        "cgroupRoot" cgroup_root: String,
        "cgroupsPerQOS" cgroups_per_qos: bool = true,
        "kubeletCgroups" kubelet_cgroups: String,
        "systemCgroups" system_cgroups: String,
        "failCgroupV1" fail_cgroup_v1: Option<bool>,
        "cpuCFSQuota" cpu_cfs_quota: bool = true,
        "cpuCFSQuotaPeriod" cpu_cfs_quota_period: GoDuration = GoDuration(Duration::from_millis(100)),
        "podPidsLimit" pod_pids_limit: i64 = -1,
        "singleProcessOOMKill" single_process_oom_kill: bool,
        "systemReserved" system_reserved: BTreeMap<String, Quantity>,
        "kubeReserved" kube_reserved: BTreeMap<String, Quantity>,
        "systemReservedCgroup" system_reserved_cgroup: String,
        "kubeReservedCgroup" kube_reserved_cgroup: String,
        "reservedSystemCPUs" reserved_system_cpus: String,
        "reservedMemory" reserved_memory: Vec<MemoryReservation>,
        "qosReserved" qos_reserved: BTreeMap<String, String>,
        "enforceNodeAllocatable" enforce_node_allocatable: Vec<String> = vec!["pods".into()],
        "cpuManagerPolicy" cpu_manager_policy: CpuManagerPolicy,
        "cpuManagerPolicyOptions" cpu_manager_policy_options: BTreeMap<String, BoolString>,
        "cpuManagerReconcilePeriod" cpu_manager_reconcile_period: GoDuration = seconds(10),
        "memoryManagerPolicy" memory_manager_policy: MemoryManagerPolicy,
        "memoryThrottlingFactor" memory_throttling_factor: f64 = 0.9,
        "memoryReservationPolicy" memory_reservation_policy: Option<MemoryReservationPolicy>,
        "topologyManagerPolicy" topology_manager_policy: TopologyManagerPolicy,
        "topologyManagerScope" topology_manager_scope: TopologyManagerScope,
        "topologyManagerPolicyOptions" topology_manager_policy_options: BTreeMap<String, String>,
        "failSwapOn" fail_swap_on: bool = true,
        "memorySwap" memory_swap: MemorySwap,

        // Pressure and shutdown
        "evictionHard" eviction_hard: BTreeMap<EvictionSignal, Threshold> = BTreeMap::from([
            (EvictionSignal::Memory, Threshold::Amount(Quantity::from_bytes(100 << 20))),
            (EvictionSignal::NodeFsBytes, Threshold::Percent(10.0)),
            (EvictionSignal::NodeFsInodes, Threshold::Percent(5.0)),
            (EvictionSignal::ImageFsBytes, Threshold::Percent(15.0)),
            (EvictionSignal::ImageFsInodes, Threshold::Percent(5.0)),
        ]),
        "evictionSoft" eviction_soft: BTreeMap<EvictionSignal, Threshold>,
        "evictionSoftGracePeriod" eviction_soft_grace_period: BTreeMap<EvictionSignal, GoDuration>,
        "evictionMinimumReclaim" eviction_minimum_reclaim: BTreeMap<EvictionSignal, Threshold>,
        "evictionPressureTransitionPeriod" eviction_pressure_transition_period: GoDuration = seconds(300),
        "evictionMaxPodGracePeriod" eviction_max_pod_grace_period: i32,
        "mergeDefaultEvictionSettings" merge_default_eviction_settings: bool,
        "kernelMemcgNotification" kernel_memcg_notification: bool,
        "shutdownGracePeriod" shutdown_grace_period: GoDuration,
        "shutdownGracePeriodCriticalPods" shutdown_grace_period_critical_pods: GoDuration,
        "shutdownGracePeriodByPodPriority" shutdown_grace_period_by_pod_priority: Vec<ShutdownGracePeriodByPodPriority>,

        // The daemon and its host
        "oomScoreAdj" oom_score_adj: i32 = -999,
        "maxOpenFiles" max_open_files: u64 = 1_000_000,
        "protectKernelDefaults" protect_kernel_defaults: bool,
        "hairpinMode" hairpin_mode: String = "promiscuous-bridge".into(),
        "makeIPTablesUtilChains" make_iptables_util_chains: bool = true,
        "iptablesMasqueradeBit" iptables_masquerade_bit: u32 = 14,
        "iptablesDropBit" iptables_drop_bit: u32 = 15,
        "featureGates" feature_gates: BTreeMap<String, bool>,
        "logging" logging: Logging,
        "tracing" tracing: Option<Tracing>,
        "runOnce" run_once: bool,
    }
}

impl KubeletConfig {
    /// Whether `enforceNodeAllocatable` has this entry.
    pub fn enforces(&self, entry: &str) -> bool {
        self.enforce_node_allocatable.iter().any(|listed| listed == entry)
    }
}

section!(Authentication {
    "x509" x509: X509Authentication,
    "webhook" webhook: WebhookAuthentication,
    "anonymous" anonymous: AnonymousAuthentication,
});

section!(X509Authentication {
    "clientCAFile" client_ca_file: PathBuf,
});

section!(WebhookAuthentication {
    "enabled" enabled: bool = true,
    "cacheTTL" cache_ttl: GoDuration = seconds(120),
});

section!(AnonymousAuthentication {
    "enabled" enabled: bool,
});

section!(Authorization {
    "mode" mode: AuthorizationMode,
    "webhook" webhook: WebhookAuthorization,
});

section!(WebhookAuthorization {
    "cacheAuthorizedTTL" cache_authorized_ttl: GoDuration = seconds(300),
    "cacheUnauthorizedTTL" cache_unauthorized_ttl: GoDuration = seconds(30),
});

section!(Logging {
    "format" format: LogFormat,
    "verbosity" verbosity: u32,
    "flushFrequency" flush_frequency: Value = "5s".into(),
    "vmodule" vmodule: Option<Value>,
    "options" options: LogOptions,
});

section!(LogOptions {
    "text" text: LogStream,
    "json" json: LogStream,
});

section!(LogStream {
    "splitStream" split_stream: bool,
    "infoBufferSize" info_buffer_size: Option<Quantity>,
});

section!(ShutdownGracePeriodByPodPriority {
    "priority" priority: i32,
    "shutdownGracePeriodSeconds" seconds: i64,
});

section!(Tracing {
    "endpoint" endpoint: String = "localhost:4317".into(),
    "samplingRatePerMillion" sampling_rate_per_million: u32,
});

impl Tracing {
    /// Returns the collector's address as a gRPC client takes it. `endpoint` has one of gRPC's own forms.
    pub fn url(&self) -> String {
        match self.endpoint.split_once(':') {
            Some(("unix", path)) => format!("unix://{}", path.strip_prefix("//").unwrap_or(path)),
            Some(("dns", name)) => format!("http://{}", name.rsplit('/').next().unwrap_or(name)),
            _ => format!("http://{}", self.endpoint),
        }
    }
}

section!(MemoryReservation {
    "numaNode" numa_node: u32,
    "limits" limits: BTreeMap<String, Quantity>,
});

section!(MemorySwap {
    "swapBehavior" swap_behavior: SwapBehavior,
});

section!(UserNamespaces {
    "idsPerPod" ids_per_pod: u32 = 65536,
});

section!(CrashLoopBackOff {
    "maxContainerRestartPeriod" max_container_restart_period: GoDuration = seconds(300),
});

/// Says how requests to the node's HTTPS API are authorized.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub enum AuthorizationMode {
    #[default]
    Webhook,
    AlwaysAllow,
}

/// Says whether cgroups are created directly or through systemd.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum CgroupDriver {
    #[default]
    Cgroupfs,
    Systemd,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

/// The values of `cpuManagerPolicy`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum CpuManagerPolicy {
    #[default]
    None,
    Static,
}

/// The values of `memoryManagerPolicy`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub enum MemoryManagerPolicy {
    #[default]
    None,
    Static,
}

/// Says what becomes of a pod whose CPUs, memory and devices cannot come from the fewest possible NUMA nodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum TopologyManagerPolicy {
    /// Nothing is aligned.
    #[default]
    None,
    /// It runs.
    BestEffort,
    /// It is refused.
    Restricted,
    /// It is refused, and so is one that needs several NUMA nodes.
    SingleNumaNode,
}

/// Says whether each container is aligned by itself, or a whole pod at once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum TopologyManagerScope {
    #[default]
    Container,
    Pod,
}

/// Says how the gate `MemoryQoS` keeps the kernel from reclaiming the memory that pods have requested.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub enum MemoryReservationPolicy {
    #[serde(alias = "")]
    None,
    /// Guaranteed pods get `memory.min`, and Burstable ones `memory.low`.
    TieredReservation,
    /// All pods get `memory.min`. Releases before 1.36 have no such field, and always do this.
    HardReservation,
}

/// Says whether pods may use swap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub enum SwapBehavior {
    #[default]
    NoSwap,
    LimitedSwap,
}

/// A boolean that upstream's schema holds as a string.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BoolString(pub bool);

impl<'de> Deserialize<'de> for BoolString {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        crate::flags::parse_bool(&keelet_model::quantity::scalar_text(deserializer)?)
            .map(Self)
            .map_err(serde::de::Error::custom)
    }
}

impl Serialize for BoolString {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}

/// A limit on a size. `None` means no limit, and is written as a negative size.
#[derive(Clone, Debug, PartialEq)]
pub struct SizeLimit(pub Option<Quantity>);

impl<'de> Deserialize<'de> for SizeLimit {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = keelet_model::quantity::scalar_text(deserializer)?;
        let size = text.strip_prefix('-').unwrap_or(&text).parse().map_err(serde::de::Error::custom)?;
        Ok(Self(Some(size).filter(|_| !text.starts_with('-'))))
    }
}

impl Serialize for SizeLimit {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.0.as_ref().map_or("-1".into(), Quantity::to_string))
    }
}

/// The values of `tlsMinVersion`. TLS 1.0 and 1.1 are accepted as a minimum, but never offered to a client.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub enum TlsVersion {
    #[default]
    #[serde(rename = "VersionTLS12", alias = "VersionTLS10", alias = "VersionTLS11")]
    Tls12,
    #[serde(rename = "VersionTLS13")]
    Tls13,
}

/// The values of `imagePullCredentialsVerificationPolicy`. An image is preloaded if no node agent recorded its pull.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub enum VerificationPolicy {
    NeverVerify,
    #[serde(alias = "")]
    NeverVerifyPreloadedImages,
    NeverVerifyAllowlistedImages,
    AlwaysVerify,
}
