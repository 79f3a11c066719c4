//! Tests of loading the KubeletConfiguration from files and flags.

use std::fs;

use serde_json::json;

use super::*;
use crate::flags::Flags;

pub const HEADER: &str = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n";

fn from_flags(flags: &str) -> Result<Config, Error> {
    Config::load(&Flags::sample(flags))
}

fn load(file: &str, flags: &str) -> Result<Config, Error> {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("config.yaml"), format!("{HEADER}{file}")).unwrap();
    from_flags(&format!("--config {}/config.yaml {flags}", dir.path().display()))
}

#[test]
fn zero_values_ask_for_defaults() {
    let file = "syncFrequency: 0s\ncgroupDriver: \"\"\nmaxPods: 0\nport: null\nevictionHard:\naddress: ''\n\
        authentication: {webhook: {cacheTTL: 0s}}\nlogging: {flushFrequency: 0, verbosity: 0}\nmemorySwap: {}\n";
    let config = load(file, "").unwrap();
    assert_eq!(config.kubelet, load("", "").unwrap().kubelet);
    assert_eq!((config.node_name.as_str(), config.warnings.len()), ("n", 0));
}

#[test]
fn some_zeros_are_values() {
    let file = "healthzPort: 0\noomScoreAdj: 0\nresolvConf: \"\"\nevictionHard: {memory.available: 0}\n";
    let kubelet = load(file, "--max-pods=0").unwrap().kubelet;
    assert_eq!((kubelet.healthz_port, kubelet.oom_score_adj, kubelet.max_pods), (0, 0, 0));
    assert_eq!(
        (json!(kubelet.resolv_conf), json!(kubelet.eviction_hard)),
        (json!(""), json!({"memory.available": "0"}))
    );
}

#[test]
fn flags_beat_the_file_and_repeat_as_upstreams_do() {
    let file =
        "maxPods: 7\nkubeReserved: {cpu: 1, memory: 1Gi}\nfeatureGates: {EnvFiles: true}\nclusterDNS: [10.0.0.9]\n";
    let flags = "--max-pods=1 --max_pods 2 --kube-reserved=cpu=100m --kube-reserved pid=5 --feature-gates=KubeletPSI=false \
        --node-labels=a=1,b=2 --node-labels=a=3 --cluster-dns=10.0.0.1 --cluster-dns=10.0.0.2 -v=4 --fail-swap-on=false \
        --seccomp-default --oom-score-adj -5 --eviction-hard=nodefs.available<5% --register-with-taints=k=v:NoSchedule \
        --manifest-url-header=a:1,b:2,a:3 --node-ip=10.0.0.5,fd00::5 --cloud-provider=";
    let config = load(file, flags).unwrap();
    let effective = json!(config.kubelet);
    let wanted = json!({
        "maxPods": 2, "kubeReserved": {"cpu": "100m", "pid": "5"}, "featureGates": {"EnvFiles": true, "KubeletPSI": false},
        "clusterDNS": ["10.0.0.1", "10.0.0.2"], "failSwapOn": false, "seccompDefault": true, "oomScoreAdj": -5,
        "evictionHard": {"nodefs.available": "5%"}, "staticPodURLHeader": {"a": ["1", "3"], "b": ["2"]},
        "registerWithTaints": [{"key": "k", "value": "v", "effect": "NoSchedule"}],
    });
    for (field, value) in wanted.as_object().unwrap() {
        assert_eq!(&effective[field], value, "{field}");
    }
    assert_eq!(json!(config.options.node_labels), json!({"a": "3", "b": "2"}));
    assert_eq!((config.kubelet.logging.verbosity, config.options.node_ip.len()), (4, 2));
}

#[test]
fn a_few_images_are_pulled_at_once_unless_anything_else_is_asked_for() {
    for (file, flags, wanted) in [
        ("", "", (false, Some(5))),
        ("serializeImagePulls: true", "", (true, None)),
        ("serializeImagePulls: false", "", (false, None)),
        ("", "--serialize-image-pulls", (true, None)),
        ("maxParallelImagePulls: 1", "", (true, Some(1))),
        ("maxParallelImagePulls: 9", "", (false, Some(9))),
    ] {
        let kubelet = load(file, flags).unwrap().kubelet;
        assert_eq!((kubelet.serialize_image_pulls, kubelet.max_parallel_image_pulls), wanted, "{file}{flags}");
    }
}

#[test]
fn some_defaults_follow_other_fields() {
    let file = "nodeStatusUpdateFrequency: 3s\nmaxParallelImagePulls: 4\nmergeDefaultEvictionSettings: true\n\
        evictionHard: {memory.available: 1Gi}\nstaticPodPath: manifests\n";
    let kubelet = load(file, "").unwrap().kubelet;
    assert_eq!((kubelet.node_status_report_frequency, kubelet.serialize_image_pulls), (GoDuration::seconds(3), false));
    assert_eq!((kubelet.eviction_hard.len(), kubelet.eviction_hard[&EvictionSignal::Memory].of(0)), (5, 1 << 30));
    assert!(kubelet.static_pod_path.is_absolute() && kubelet.static_pod_path.ends_with("manifests"));
}

#[test]
fn without_a_file_the_api_is_closed_until_a_flag_opens_it() {
    let access = |flags| {
        let Config { kubelet, warnings, .. } = from_flags(flags).unwrap();
        let is_warned = warnings.iter().any(|warning| warning.starts_with("without --config"));
        (kubelet.authentication.anonymous.enabled, kubelet.authorization.mode, kubelet.read_only_port, is_warned)
    };
    assert_eq!(access("--kubeconfig=k"), (false, AuthorizationMode::Webhook, 0, true));
    assert_eq!(access(""), (false, AuthorizationMode::AlwaysAllow, 0, true));
    let open = "--kubeconfig=k --anonymous-auth --authorization-mode=AlwaysAllow";
    assert_eq!(access(open), (true, AuthorizationMode::AlwaysAllow, 0, false));
}

#[test]
fn default_thresholds_come_only_with_a_main_file_and_missing_ones_are_named() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("a.conf"), format!("{HEADER}evictionHard: {{nodefs.available: 1%}}")).unwrap();
    let config = from_flags(&format!("--config-dir={}", dir.path().display())).unwrap();
    assert_eq!(json!(config.kubelet.eviction_hard), json!({"nodefs.available": "1%"}));
    let warning_text = "a.conf, line 3: evictionHard: nothing is evicted for memory.available, nodefs.inodesFree";
    assert!(config.warnings[0].contains(warning_text) && config.warnings[0].contains("mergeDefaultEvictionSettings"));
    assert!(from_flags("").unwrap().kubelet.eviction_hard.is_empty());
}

#[test]
fn unusual_values_that_the_kubelet_accepts_mean_the_same() {
    let cases = [
        ("maxPods: 1\nmaxPods: 2", "", "/maxPods", json!(2), "the last value counts"),
        ("maxPods: 2\n---\nmaxPods: 3", "", "/maxPods", json!(2), "only the first counts"),
        ("clusterDNS: ['', 010.0.0.1]", "", "/clusterDNS", json!(["10.0.0.1"]), "line 3: clusterDNS[0]: is no IP"),
        ("containerLogMaxSize: '-1'", "", "/containerLogMaxSize", json!("-1"), ""),
        ("", "--container-log-max-size -5Mi", "/containerLogMaxSize", json!("-1"), ""),
        ("volumeStatsAggPeriod: -1s", "", "/volumeStatsAggPeriod", json!("0s"), ""),
        ("", "--minimum-image-ttl-duration -1m", "/imageMinimumGCAge", json!("0s"), ""),
        ("authentication: {webhook: {cacheTTL: -1h}}", "", "/authentication/webhook/cacheTTL", json!("0s"), ""),
        ("healthzBindAddress: localhost", "", "/healthzBindAddress", json!("localhost"), ""),
        ("syncFrequency: .5m1s", "", "/syncFrequency", json!("31s"), ""),
        ("reservedSystemCPUs: 0", "", "/reservedSystemCPUs", json!("0"), ""),
        ("failSwapOn: no", "", "/failSwapOn", json!(false), ""),
    ];
    for (file, flags, pointer, wanted, warning) in cases {
        let config = load(file, flags).unwrap();
        assert_eq!(json!(config.kubelet).pointer(pointer), Some(&wanted), "{file}{flags}");
        let warning_text = config.warnings.join("\n");
        assert!(
            warning_text.contains(warning) && warning_text.is_empty() == warning.is_empty(),
            "{file}{flags}: {warning_text}"
        );
    }
}

#[test]
fn drop_ins_merge_in_name_order() {
    let dir = tempfile::tempdir().unwrap();
    for (name, text) in [("10.conf", "maxPods: 1\npodsPerCore: 9"), ("20.conf", "maxPods: 2"), ("30.conf.bak", "[")] {
        fs::write(dir.path().join(name), format!("{HEADER}{text}")).unwrap();
    }
    let kubelet = load("maxPods: 7", &format!("--config-dir={}", dir.path().display())).unwrap().kubelet;
    assert_eq!((kubelet.max_pods, kubelet.pods_per_core), (2, 9));
}

#[test]
fn a_drop_in_takes_back_with_zero_or_null_and_merges_with_the_default_thresholds() {
    let dir = tempfile::tempdir().unwrap();
    let text = "readOnlyPort: 0\nmaxPods: null\nevictionHard: {memory.available: 1Gi, nodefs.available: null}\n";
    fs::write(dir.path().join("a.conf"), format!("{HEADER}{text}")).unwrap();
    let flag = format!("--config-dir={}", dir.path().display());
    let kubelet = load("readOnlyPort: 10255\nmaxPods: 7", &flag).unwrap().kubelet;
    assert_eq!((kubelet.read_only_port, kubelet.max_pods), (0, 110));
    let wanted = json!({
        "memory.available": "1Gi", "nodefs.inodesFree": "5%", "imagefs.available": "15%", "imagefs.inodesFree": "5%",
    });
    assert_eq!(json!(kubelet.eviction_hard), wanted);
}

#[test]
fn a_gate_is_warned_about_unless_keelet_behaves_so() {
    let warnings = load("featureGates: {EventedPLEG: true, NodeSwap: true, ImageVolume: false}", "").unwrap().warnings;
    assert!(matches!(&warnings[..], [one] if one.ends_with("featureGates.EventedPLEG: has no effect on keelet")));
}

#[test]
fn errors_name_the_origin_and_the_field() {
    let cases = [
        (
            "imageGCHighThresholdPercent: 140",
            "",
            "config.yaml, line 3: imageGCHighThresholdPercent: must be from 0 to 100",
        ),
        ("maxPods: many", "", "config.yaml, line 3: maxPods: invalid type"),
        ("authorization: {mode: Open}", "", "config.yaml, line 3: authorization.mode: unknown variant `Open`"),
        ("syncFrequency: 10", "", "config.yaml, line 3: syncFrequency: \"10\" is not a duration"),
        ("evictionHard: {memory.free: 1Gi}", "", "unknown variant `memory.free`"),
        ("qosReserved: {memory: 50%}", "", "config.yaml, line 3: qosReserved: keelet does not support"),
        ("memoryManagerPolicy: Static", "", "reservedMemory: memoryManagerPolicy: Static needs some memory"),
        ("memoryManagerPolicy: Static", "--reserved-memory=0:memory=1Gi;0:memory=2Gi", "NUMA node 0 is given twice"),
        ("", "--reserved-memory=memory=1Gi", "is not of the form 0:memory=1Gi"),
        (
            "topologyManagerPolicy: restricted",
            "--topology-manager-policy-options=closest=true",
            "\"closest\" is neither",
        ),
        ("cpuManagerPolicyOptions: {align-by-socket: true}", "", "needs the feature gate CPUManagerPolicyAlphaOptions"),
        ("cpuManagerPolicyOptions: {full-cpus-only: true}", "", "expected one of `full-pcpus-only`"),
        ("allowedUnsafeSysctls: [vm.*]", "", "allowedUnsafeSysctls: \"vm.*\""),
        ("oomScoreAdj: 1", "--oom-score-adj=2000", "--oom-score-adj: oomScoreAdj: must be from -1000 to 1000"),
        ("syncFrequency: -1s", "", "config.yaml, line 3: syncFrequency: must be more than 0"),
        ("evictionHard:\n  pid.available: 1\n  memory.available: lots", "", "line 5: evictionHard.memory.available: "),
        ("maxPods: 1\nimageGCHighThresholdPercent: 50", "", "line 4: imageGCLowThresholdPercent: must be less"),
        ("clusterDomain: \"a\\nnameserver 192.0.2.1\"", "", "line 3: clusterDomain: must be a DNS name"),
        ("featureGates:\n  Teleport: true", "", "line 4: featureGates.Teleport: Kubernetes 1.34 to 1.36 has no such"),
        (
            "",
            "--feature-gates=SidecarContainers=false",
            "--feature-gates: featureGates.SidecarContainers: this feature",
        ),
        ("featureGates: {PodLevelResourceManagers: true}", "", "PodLevelResourceManagers: keelet does not support"),
        ("", "--emulated-version=1.33", "--emulated-version: \"1.33\" is no release that this keelet knows"),
        ("", "--exit-on-lock-contention", "--exit-on-lock-contention: needs --lock-file"),
        ("", "--config-trial-duration=10", "--config-trial-duration: \"10\" is not a duration"),
        ("", "--port=x", "--port: \"x\" is not a whole number"),
        ("", "--node-ip=10.0.0.1,10.0.0.2", "--node-ip: must be one address"),
        ("", "--cloud-provider=aws", "--cloud-provider: unknown variant `aws`"),
        ("", "--node-labels=node-role.kubernetes.io/x=", "--node-labels: a node may not give itself"),
    ];
    for (file, flags, wanted) in cases {
        let error = load(file, flags).unwrap_err().to_string();
        assert!(error.contains(wanted), "{error}");
    }
    assert!(from_flags("--config=/no/such/file").unwrap_err().to_string().starts_with("/no/such/file: No such file"));
}

#[test]
fn unknown_and_ignored_settings_are_named() {
    let file = "maxPod: 0\nauthentication: {webhok: {}}\nhairpinMode: none\n";
    let warnings = load(file, "--pod-infra-container-image=pause").unwrap().warnings.join("\n");
    for wanted in [
        "line 3: maxPod: unknown field",
        "line 4: authentication.webhok: unknown",
        "hairpinMode: has no effect",
        "--pod-infra",
    ] {
        assert!(warnings.contains(wanted), "{warnings}");
    }
}

#[test]
fn the_unsupported_field_tables_name_real_fields() {
    let defaults = json!(KubeletConfig::default());
    for field in unsupported_fields::REFUSED.iter().chain(unsupported_fields::IGNORED) {
        assert!(defaults.pointer(&format!("/{}", field.replace('.', "/"))).is_some(), "{field}");
    }
}

#[test]
fn one_run_names_every_invalid_field_and_flag() {
    let file = "cpuManagerPolicy: such\nauthentication: {anonymous: {enabled: 3}, webhook: {cacheTTL: soon}}\n\
        imageGCHighThresholdPercent: 200\nrunOnce: true\nfeatureGates: {One: true, Two: true}";
    let error = load(file, "--max-pods=many --node-labels=kubernetes.io/role=a").unwrap_err();
    let wanted = "cpuManagerPolicy anonymous.enabled webhook.cacheTTL imageGCHighThresholdPercent runOnce \
        featureGates.One featureGates.Two --max-pods --node-labels";
    for name in wanted.split_whitespace() {
        assert_eq!(error.each().filter(|line| line.contains(&format!("{name}: "))).count(), 1, "{name}: {error}");
    }
    assert_eq!(error.each().count(), 9, "{error}");
}
