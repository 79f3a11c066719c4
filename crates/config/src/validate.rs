//! Validates the rules that a field's type cannot express.

use std::collections::BTreeMap;
use std::time::Duration;

use keelet_host::machine::cpus::CpuSet;
use keelet_model::names::{dotted_sysctl, is_dns_subdomain, is_label_value, is_qualified_name, sysctl_namespace};
use keelet_model::{Quantity, Taint};

use crate::{
    CpuManagerPolicy, Error, KubeletConfig, MemoryReservationPolicy, Options, image_verification, resource_managers,
};

/// Returns each field that is invalid, with the reason.
pub fn kubelet(config: &KubeletConfig) -> Vec<(&'static str, String)> {
    let high = config.image_gc_high_threshold_percent;
    let low = config.image_gc_low_threshold_percent;
    let parallel_pulls = config.max_parallel_image_pulls;
    let max_age = config.image_maximum_gc_age.0;
    let min_age = config.image_minimum_gc_age.0;
    let quota_periods = Duration::from_millis(1)..=Duration::from_secs(1);
    let restart_periods = Duration::from_secs(1)..=Duration::from_secs(300);
    let enforced = &config.enforce_node_allocatable;
    let ids = config.user_namespaces.ids_per_pod;
    let is_enforceable = |entry: &String| {
        entry == "pods" || ["system-reserved", "kube-reserved"].contains(&entry.trim_end_matches("-compressible"))
    };
    let reserved_cpu =
        [&config.kube_reserved, &config.system_reserved].map(|reserved| reserved.get("cpu").map_or(0, Quantity::milli));
    let reserves_cpu = reserved_cpu != [0, 0] || !config.reserved_system_cpus.is_empty();
    let is_socket = |endpoint: &str| endpoint.starts_with("unix:///") || endpoint.starts_with('/');
    let is_collector = |url: &str| is_socket(url) || url.parse::<http::Uri>().is_ok_and(|uri| uri.path() == "/");
    let is_reservable = |reserved: &BTreeMap<String, Quantity>| {
        reserved.keys().all(|name| ["cpu", "memory", "ephemeral-storage", "pid"].contains(&name.as_str()))
    };
    let is_confined = |pattern: &String| sysctl_namespace(dotted_sysctl(pattern).trim_end_matches('*')).is_some();
    let is_web = |url: url::Url| matches!(url.scheme(), "http" | "https");
    let is_header = |(name, values): (&String, &Vec<String>)| {
        name.parse::<http::HeaderName>().is_ok()
            && values.iter().all(|value| value.parse::<http::HeaderValue>().is_ok())
    };
    let protects_memory =
        config.memory_reservation_policy.is_some_and(|policy| policy != MemoryReservationPolicy::None);
    let positive = "must be more than 0";
    let reservable = "only cpu, memory, ephemeral-storage and pid can be reserved";

    #[rustfmt::skip]
    let rules = [
        ("port", config.port > 0, positive),
        ("nodeLeaseDurationSeconds", config.node_lease_duration_seconds > 0, positive),
        ("nodeStatusUpdateFrequency", !config.node_status_update_frequency.0.is_zero(), positive),
        ("fileCheckFrequency", !config.file_check_frequency.0.is_zero(), positive),
        ("httpCheckFrequency", !config.http_check_frequency.0.is_zero(), positive),
        ("syncFrequency", !config.sync_frequency.0.is_zero(), positive),
        ("runtimeRequestTimeout", !config.runtime_request_timeout.0.is_zero(), positive),
        ("containerLogMaxWorkers", config.container_log_max_workers > 0, positive),
        ("maxParallelImagePulls", parallel_pulls != Some(0), positive),
        ("maxParallelImagePulls", !config.serialize_image_pulls || parallel_pulls <= Some(1), "needs serializeImagePulls: false"),
        ("imageGCHighThresholdPercent", high <= 100, "must be from 0 to 100"),
        ("imageGCLowThresholdPercent", low < high, "must be less than imageGCHighThresholdPercent"),
        ("imageMaximumGCAge", max_age.is_zero() || max_age > min_age, "must be more than imageMinimumGCAge"),
        ("iptablesMasqueradeBit", config.iptables_masquerade_bit < 32, "must be from 0 to 31"),
        ("iptablesDropBit", config.iptables_drop_bit < 32, "must be from 0 to 31"),
        ("nodeStatusMaxImages", config.node_status_max_images >= -1, "must be -1 or more"),
        ("oomScoreAdj", (-1000..=1000).contains(&config.oom_score_adj), "must be from -1000 to 1000"),
        ("cpuCFSQuotaPeriod", quota_periods.contains(&config.cpu_cfs_quota_period.0), "must be from 1ms to 1s"),
        ("containerLogMaxFiles", config.container_log_max_files > 1, "must be 2 or more"),
        ("containerLogMonitorInterval", config.container_log_monitor_interval.0.as_secs() >= 3, "must be 3s or more"),
        ("crashLoopBackOff.maxContainerRestartPeriod", restart_periods.contains(&config.crash_loop_back_off.max_container_restart_period.0), "must be from 1s to 300s"),
        ("shutdownGracePeriodCriticalPods", config.shutdown_grace_period_critical_pods <= config.shutdown_grace_period, "must not exceed shutdownGracePeriod"),
        ("userNamespaces.idsPerPod", ids > 0 && ids.is_multiple_of(65536), "must be a multiple of 65536"),
        ("podLogsDir", config.pod_logs_dir.is_absolute(), "must be an absolute path"),
        ("tlsPrivateKeyFile", config.tls_cert_file.as_os_str().is_empty() == config.tls_private_key_file.as_os_str().is_empty(), "must be given together with tlsCertFile"),
        ("containerRuntimeEndpoint", is_socket(&config.container_runtime_endpoint), "must be a socket, as in unix:///run/containerd/containerd.sock"),
        ("imageServiceEndpoint", config.image_service_endpoint.is_empty() || is_socket(&config.image_service_endpoint), "must be a socket, as in unix:///run/containerd/containerd.sock"),
        ("staticPodURL", config.static_pod_url.is_empty() || config.static_pod_url.parse().is_ok_and(is_web), "must be an http or https URL"),
        ("staticPodURLHeader", config.static_pod_url_header.iter().all(is_header), "holds an invalid header"),
        ("clusterDomain", config.cluster_domain.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)), "must be a DNS name"),
        ("serverTLSBootstrap", !config.server_tls_bootstrap || config.feature_gates.get("RotateKubeletServerCertificate") != Some(&false), "needs the feature gate RotateKubeletServerCertificate"),
        ("tracing.samplingRatePerMillion", config.tracing.iter().all(|tracing| tracing.sampling_rate_per_million <= 1_000_000), "must be at most 1000000"),
        ("tracing.endpoint", config.tracing.iter().all(|tracing| is_collector(&tracing.url())), "must be a host and a port, as in localhost:4317, or a socket, as in unix:///run/otlp.sock"),
        ("memoryThrottlingFactor", config.memory_throttling_factor > 0.0 && config.memory_throttling_factor <= 1.0, "must be more than 0 and at most 1"),
        ("memoryReservationPolicy", !protects_memory || ["MemoryQoS", "AllAlpha"].iter().any(|gate| config.feature_gates.get(*gate) == Some(&true)), "needs the feature gate MemoryQoS"),
        ("podCIDR", config.pod_cidr.split_terminator(',').all(|cidr| cidr.parse::<ipnet::IpNet>().is_ok()), "must be a CIDR such as 10.244.0.0/24"),
        ("kubeReserved", is_reservable(&config.kube_reserved), reservable),
        ("systemReserved", is_reservable(&config.system_reserved), reservable),
        ("enforceNodeAllocatable", enforced == &["none"] || enforced.iter().all(is_enforceable), "may hold pods, system-reserved and kube-reserved, the last two also with -compressible; or none alone"),
        ("enforceNodeAllocatable", config.cgroups_per_qos || enforced.iter().all(|entry| entry == "none"), "must be empty when cgroupsPerQOS is false"),
        ("systemReservedCgroup", !config.system_reserved_cgroup.is_empty() || !enforced.iter().any(|entry| entry.starts_with("system")), "must be given to enforce system-reserved"),
        ("kubeReservedCgroup", !config.kube_reserved_cgroup.is_empty() || !enforced.iter().any(|entry| entry.starts_with("kube")), "must be given to enforce kube-reserved"),
        ("reservedSystemCPUs", config.reserved_system_cpus.parse::<CpuSet>().is_ok(), "must be a list of CPUs such as 0-3,8"),
        ("cpuManagerPolicy", config.cpu_manager_policy == CpuManagerPolicy::None || reserves_cpu, "static needs reservedSystemCPUs, or cpu in kubeReserved or systemReserved"),
        ("shutdownGracePeriodByPodPriority", config.shutdown_grace_period_by_pod_priority.is_empty() || config.shutdown_grace_period.0.is_zero(), "cannot be given together with shutdownGracePeriod"),
        ("evictionSoftGracePeriod", config.eviction_soft.keys().all(|signal| config.eviction_soft_grace_period.contains_key(signal)), "must name every signal of evictionSoft"),
        ("hairpinMode", ["promiscuous-bridge", "hairpin-veth", "none"].contains(&config.hairpin_mode.as_str()), "must be promiscuous-bridge, hairpin-veth or none"),
        ("configMapAndSecretChangeDetectionStrategy", ["Watch", "Cache", "Get"].contains(&config.change_detection_strategy.as_str()), "must be Watch, Cache or Get"),
    ];
    let broken = rules.into_iter().filter(|(_, holds, _)| !holds);
    let mut invalid: Vec<_> = broken.map(|(field, _, problem)| (field, problem.to_owned())).collect();
    invalid.extend(image_verification::first_invalid_field(config));
    invalid.extend(resource_managers::invalid_fields(config));
    for pattern in config.allowed_unsafe_sysctls.iter().filter(|pattern| !is_confined(pattern)) {
        invalid
            .push(("allowedUnsafeSysctls", format!("{pattern:?} is not known to be confined to a pod's namespaces")));
    }
    for Taint { key, value, .. } in &config.register_with_taints {
        if !is_qualified_name(key) || !is_label_value(value) {
            invalid.push(("registerWithTaints", format!("{key}={value} is not a valid key and value")));
        }
    }
    invalid
}

/// Returns what is wrong with the node's name, and with the settings that only flags can give.
pub fn options(options: &Options, node_name: &str) -> Vec<Error> {
    let mut errors = Vec::new();
    if !is_dns_subdomain(node_name) {
        errors.push(Error::new("--hostname-override", format!("{node_name:?} cannot name a Node; give a DNS name")));
    }
    match options.node_ip[..] {
        [] | [_] => {}
        [a, b] if a.is_ipv4() != b.is_ipv4() && !a.is_unspecified() && !b.is_unspecified() => {}
        _ => errors.push(Error::new("--node-ip", "must be one address, or one IPv4 and one IPv6 address")),
    }
    for (key, value) in &options.node_labels {
        if !is_qualified_name(key) || !is_label_value(value) {
            errors.push(Error::new("--node-labels", format!("{key}={value} is not a valid label")));
        } else if !node_may_set(key) {
            errors.push(Error::new("--node-labels", format!("a node may not give itself {key}; use kubectl label")));
        }
    }
    let has_cluster = options.kubeconfig.is_some();
    #[rustfmt::skip]
    let needs = [
        ("--image-credential-provider-config", options.image_credential_provider_config.is_some(),
            "--image-credential-provider-bin-dir", options.image_credential_provider_bin_dir.is_some()),
        ("--exit-on-lock-contention", options.exit_on_lock_contention, "--lock-file", options.lock_file.is_some()),
        ("--bootstrap-kubeconfig", options.bootstrap_kubeconfig.is_some(), "--kubeconfig", has_cluster),
    ];
    let unmet = needs.into_iter().filter(|(_, is_given, _, is_met)| *is_given && !is_met);
    errors.extend(unmet.map(|(flag, _, needed, _)| Error::new(flag, format!("needs {needed}"))));
    errors
}

/// Whether the NodeRestriction admission plugin lets a node set this label.
fn node_may_set(label: &str) -> bool {
    let (domain, name) = label.split_once('/').unwrap_or(("", label));
    let within = |parent: &str| domain.strip_suffix(parent).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
    match domain {
        "kubernetes.io" => ["hostname", "os", "arch"].contains(&name),
        "beta.kubernetes.io" => ["os", "arch", "instance-type"].contains(&name),
        "topology.kubernetes.io" | "failure-domain.beta.kubernetes.io" => ["zone", "region"].contains(&name),
        _ => {
            within("kubelet.kubernetes.io")
                || within("node.kubernetes.io")
                || !(within("kubernetes.io") || within("k8s.io"))
        }
    }
}
