//! Tests of admission on a small node.

use std::sync::Arc;

use keelet_config::Config;
use keelet_model::{CPU, MEMORY, PODS, PodSource, ResourceAmounts, Taint, TaintEffect};

use super::*;

/// Runs admission for `pod` on a node with 1 CPU. An admitted pod is a UID and a spec, and is terminating if its UID
/// says so.
fn result_of(pod: &Pod, admitted: &[(&str, String)], adjust: fn(&mut Machine, &mut runtime::Health)) -> AdmitResult {
    let facts = NodeFacts {
        labels: [("zone".into(), "a".into())].into(),
        taints: vec![Taint { key: "drain".into(), value: String::new(), effect: TaintEffect::NoExecute }],
        allocatable: ResourceAmounts(
            [(CPU.into(), 1000), (MEMORY.into(), 1000), (PODS.into(), 4), ("x.example/gpu".into(), 1)].into(),
        ),
        ..NodeFacts::default()
    };
    let mut machine = Machine { kernel: "4.9.0".into(), ..Machine::default() };
    let mut runtime = runtime::Health::default();
    adjust(&mut machine, &mut runtime);
    let config = Config::sample(
        "--allowed-unsafe-sysctls=kernel.msg*,net/core/somaxconn --feature-gates=EnvFiles=false,UserNamespacesSupport=false",
    );
    let pods: Vec<_> = admitted
        .iter()
        .map(|(uid, spec)| (uid, Pod::sample(spec)))
        .map(|(uid, pod)| (uid, pod.requests(), pod))
        .collect();
    let admitted = pods.iter().map(|(uid, requests, pod)| {
        let mut pod = pod.clone();
        pod.meta.uid = uid.to_string();
        AdmittedPod { pod: Arc::new(pod), requests, is_terminating: uid.starts_with("terminating") }
    });
    admit(
        pod,
        &NodeInfo { facts: &facts, config: &config, machine: &machine, runtime: &runtime },
        &admitted.collect::<Vec<_>>(),
    )
}

fn tolerant(spec: &str) -> Pod {
    Pod::sample(&format!("tolerations: [{{operator: Exists}}]\n{spec}"))
}

fn reason(result: AdmitResult) -> String {
    match result {
        AdmitResult::Admit { .. } => "admitted".into(),
        AdmitResult::Reject { failure, .. } => failure.reason,
    }
}

fn requesting(resources: &str) -> String {
    format!("containers: [{{resources: {{requests: {{{resources}}}}}}}]")
}

fn on_port(port: &str) -> String {
    format!("containers: [{{ports: [{{hostPort: 80, {port}}}]}}]")
}

#[test]
fn each_rule_has_its_reason() {
    let admitted = [("a", requesting("cpu: 600m, x.example/gpu: 1")), ("b", on_port("hostIP: 10.0.0.1"))];
    let sysctl = |name: &str, more: &str| format!("securityContext: {{sysctls: [{{name: {name}}}]}}\n{more}");
    let cases = [
        (requesting("cpu: 400m, elsewhere.example/licence: 9"), "admitted"),
        (requesting("cpu: 401m, memory: 1001"), "OutOfcpu"),
        (requesting("x.example/gpu: 1"), "OutOfx.example/gpu"),
        (on_port(""), "NodePorts"),
        (on_port("hostIP: 10.0.0.2"), "admitted"),
        (on_port("protocol: UDP"), "admitted"),
        ("nodeSelector: {zone: b}".into(), "NodeAffinity"),
        ("os: {name: windows}".into(), "PodOSNotSupported"),
        ("containers: [{lifecycle: {stopSignal: SIGINT}}]".into(), "UnsupportedPodField"),
        ("hostnameOverride: db".into(), "admitted"),
        ("hostUsers: false".into(), "PodFeatureUnsupported"),
        ("containers: [{env: [{name: A, valueFrom: {fileKeyRef: {key: K}}}]}]".into(), "PodFeatureUnsupported"),
        ("securityContext: {supplementalGroupsPolicy: Strict}".into(), "SupplementalGroupsPolicyNotSupported"),
        ("containers: [{securityContext: {appArmorProfile: {type: RuntimeDefault}}}]".into(), "AppArmor"),
        (sysctl("kernel.msgmax", ""), "admitted"),
        (sysctl("net.core.somaxconn", "hostIPC: true"), "admitted"),
        (sysctl("kernel.msgmax", "hostIPC: true"), "SysctlForbidden"),
        (sysctl("net/ipv4/tcp_syncookies", "hostNetwork: true"), "SysctlForbidden"),
        (sysctl("net.ipv4.tcp_rmem", ""), "SysctlForbidden"),
    ];
    for (spec, wanted) in cases {
        assert_eq!(reason(result_of(&tolerant(&spec), &admitted, |_, _| {})), wanted, "{spec}");
    }
    assert_eq!(reason(result_of(&Pod::sample("containers: []"), &[], |_, _| {})), "TaintToleration");
    let full = ["a", "b", "c", "d"].map(|uid| (uid, requesting("")));
    assert_eq!(reason(result_of(&tolerant(""), &full, |_, _| {})), "OutOfpods");
}

#[test]
fn a_label_that_the_runtime_would_drop_is_refused() {
    let labelled = |label: &str| tolerant(&format!("containers: [{{securityContext: {{seLinuxOptions: {label}}}}}]"));
    let ignore_selinux = |machine: &mut Machine, runtime: &mut runtime::Health| {
        machine.selinux = true;
        runtime.ignores_selinux = true;
    };
    assert_eq!(reason(result_of(&labelled("{level: 's0:c1'}"), &[], ignore_selinux)), "SELinux");
    assert_eq!(reason(result_of(&labelled("{type: spc_t}"), &[], ignore_selinux)), "admitted");
}

#[test]
fn a_pod_waits_for_terminating_pods_only_if_they_are_in_its_way() {
    let admitted = [("terminating-big", requesting("cpu: 900m")), ("terminating-port", on_port(""))];
    let after = |spec: String| match result_of(&tolerant(&spec), &admitted, |_, _| {}) {
        AdmitResult::Admit { after, .. } => after,
        rejection => panic!("{rejection:?}"),
    };
    assert_eq!(after(requesting("cpu: 100m")), [""; 0]);
    assert_eq!(after(on_port("")), ["terminating-port"]);
    assert!(after(requesting("cpu: 200m")).contains(&"terminating-big".into()));
}

#[test]
fn a_critical_pod_preempts_the_least_that_will_do() {
    let guaranteed = "containers: [{resources: {limits: {cpu: 500m, memory: 1}}}]".to_owned();
    let admitted =
        [("guaranteed", guaranteed), ("small", requesting("cpu: 100m")), ("medium", requesting("cpu: 400m"))];
    let victims = |cpu: &str| {
        let mut pod = Pod::sample(&requesting(&format!("cpu: {cpu}")));
        pod.source = PodSource::File;
        match result_of(&pod, &admitted, |_, _| {}) {
            AdmitResult::Admit { after, preempt } if after == preempt => preempt.join(" "),
            other => reason(other),
        }
    };
    let outcomes = ["100m", "300m", "500m", "600m", "1001m"].map(victims);
    assert_eq!(outcomes, ["small", "medium", "medium small", "guaranteed small", "UnexpectedAdmissionError"]);
}
