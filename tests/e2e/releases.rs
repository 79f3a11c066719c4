//! The node's release, and the pod fields that Kubernetes 1.35 and 1.36 turn on.

use crate::harness::*;

const STORED_RELEASE: &str = "/var/lib/kubelet/keelet/release.json";
const SCRATCH: &str = "volumeMounts: [{name: v, mountPath: /v}]";
const VOLUMES: &str = "volumes: [{name: v}]";

#[test]
fn the_release_is_stored_and_is_never_newer_than_the_api_server() {
    let ns = Space::alone();
    let id = main_status(&ns.run("p", ""))["containerID"].clone();
    let server = api::get("/version");
    let stored = || sh(&format!("jq -r .release {STORED_RELEASE} || true"));
    assert_eq!(stored(), format!("1.{}", text(&server["minor"])));

    sh(&format!("rm {STORED_RELEASE}"));
    agent::restart("", "--emulated-version=1.36");
    until("the choice", || stored() == format!("1.{}", text(&server["minor"])));
    let is_held_back = || find_event("default", "ReleaseHeldBack", "and not 1.36").is_some();
    until("the event, if the server is older", || is_held_back() == (server["minor"] != "36"));
    assert!(text(&api::node()["status"]["nodeInfo"]["kubeletVersion"]).starts_with(&format!("v{}.", stored())));
    assert_eq!(main_status(&ns.ready("p"))["containerID"], id);
}

#[test]
fn a_shared_configuration_may_name_the_gates_and_fields_of_any_release() {
    let ns = Space::alone();
    let gates = "NodeDeclaredFeatures: true, KubeletInUserNamespace: true, AllBeta: true, HostnameOverride: false";
    agent::restart(&format!("{{featureGates: {{{gates}}}, memoryReservationPolicy: None}}"), "");
    assert_eq!(ns.output("p", "run: echo up"), "up");
    let refused = ns.finish("q", "spec: {hostnameOverride: x}")["status"].take();
    assert!(refused["phase"] == "Failed" && text(&refused["message"]).contains("HostnameOverride"), "{refused}");
}

#[test]
fn the_hostname_can_be_overridden() {
    let pod = "{run: 'hostname; grep -c db.example.org /etc/hosts', spec: {hostnameOverride: db.example.org}}";
    assert_eq!(Space::new().output("p", pod), "db.example.org\n1");
}

#[test]
fn a_variable_comes_from_a_file_in_a_volume_and_from_nowhere_else() {
    let ns = Space::new();
    let pod = |writer: &str, key: &str| {
        let from = |key: &str, optional| json!({"fileKeyRef": {"volumeName": "v", "path": "env", "key": key, "optional": optional}});
        let env =
            json!([{"name": "A", "valueFrom": from(key, false)}, {"name": "B", "valueFrom": from("ABSENT", true)}]);
        let init = format!("initContainers: [{{name: init, run: {}, {SCRATCH}}}]", json!(writer));
        format!("{{run: 'echo $A ${{B-unset}}', env: {env}, spec: {{{VOLUMES}, {init}}}}}")
    };
    let writer = r##"printf "# A comment\nKEY='from a file'\n" >/v/env"##;
    assert_eq!(ns.output("p", &pod(writer, "KEY")), "from a file unset");
    ns.pod("missing", &pod(writer, "OTHER"));
    assert!(ns.waiting("missing", "CreateContainerConfigError").contains("OTHER"));

    let outside = sh("file=$(mktemp); echo \"KEY='of the node'\" >$file; echo $file");
    ns.pod("link", &pod(&format!("ln -s {outside} /v/env"), "KEY"));
    ns.waiting("link", "CreateContainerConfigError");
}

#[test]
fn a_container_restarts_only_on_the_exit_codes_of_its_rule() {
    let rule = "restartPolicyRules: [{action: Restart, exitCodes: {operator: In, values: [42]}}]";
    let script = "'[ -e /v/seen ] && exit 7; touch /v/seen; exit 42'";
    let pod = format!(
        "{{run: {script}, restartPolicy: Never, {rule}, {SCRATCH}, spec: {{{VOLUMES}, restartPolicy: Always}}}}"
    );
    let ended = Space::new().finish("p", &pod);
    assert_eq!(ended["status"]["phase"], "Failed");
    assert_eq!([&main_status(&ended)["restartCount"], &main_status(&ended)["state"]["terminated"]["exitCode"]], [1, 7]);
}

/// It is a static pod, because a 1.34 API server does not admit this action.
#[test]
fn a_rule_restarts_all_containers_in_the_same_sandbox() {
    let ns = Space::new();
    let short = format!("
        run: 'hostname -i >>/v/ips; [ $(wc -l </v/inits) = 2 ] || exit 42; until [ $(wc -l </v/sides) = 2 ]; do sleep .1; done; [ $(uniq /v/ips | wc -l) = 1 ]'
        restartPolicy: Never
        restartPolicyRules: [{{action: RestartAllContainers, exitCodes: {{operator: In, values: [42]}}}}]
        {SCRATCH}
        spec:
          restartPolicy: Never
          {VOLUMES}
          initContainers:
          - {{name: side, restartPolicy: Always, run: 'echo >>/v/sides; {IDLE}', {SCRATCH}}}
          - {{name: init, run: 'until [ -s /v/sides ]; do sleep .1; done; echo >>/v/inits', {SCRATCH}}}");
    let path = format!("{MANIFESTS}/{}.yaml", ns.name);
    let _file = Afterwards(format!("rm {path}"));
    std::fs::write(&path, ns.manifest("p", &short).to_string()).unwrap();
    let pod = wait_for("the pod's end", || {
        let pods = api::from_node("/pods");
        let pod = items(&pods["items"]).iter().find(|pod| pod["metadata"]["namespace"] == ns.name)?;
        ["Succeeded", "Failed"].contains(&text(&pod["status"]["phase"])).then(|| pod.clone())
    });
    assert_eq!(pod["status"]["phase"], "Succeeded", "{pod}");
    assert_eq!(main_status(&pod)["restartCount"], 1);
    assert!(!holds(&pod, "AllContainersRestarting"));
}

/// An older containerd would ignore the request: 1 leaves an empty directory, and 2.1 mounts more than the subPath.
#[test]
fn an_image_is_a_read_only_volume_or_the_pod_is_told_why_not() {
    let ns = Space::new();
    sh("echo numbers >$TMPDIR/weights; scripts/image localhost:5000/model:1 {} $TMPDIR/weights=data/weights");
    let version = cri::containerd_version();
    for (name, sub_path, file, needed) in [("whole", "", "data/weights", "2.1"), ("part", "data", "weights", "2.2")] {
        let pod = format!(
            "
            run: cat /v/{file} && ! touch /v/new 2>/dev/null
            volumeMounts: [{{name: v, mountPath: /v, subPath: '{sub_path}'}}]
            spec: {{volumes: [{{name: v, image: {{reference: 'localhost:5000/model:1'}}}}]}}"
        );
        if version.as_str() < needed {
            ns.pod(name, &pod);
            assert!(ns.waiting(name, "CreateContainerConfigError").contains("containerd 2."));
        } else {
            assert_eq!(ns.output(name, &pod), "numbers");
        }
    }
}

#[test]
fn memory_qos_throttles_a_container_below_its_limit() {
    let ns = Space::alone_in_guest();
    guest::restart_agent("{featureGates: {MemoryQoS: true}, memoryThrottlingFactor: 0.5}", "");
    let pod = "{run: 'cd /sys/fs/cgroup; cat memory.min memory.high', resources: {requests: {memory: 32Mi}, limits: {memory: 64Mi}}}";
    assert_eq!(ns.output("p", pod), format!("{}\n{}", 32 << 20, 48 << 20));
}

#[test]
fn a_query_reads_the_journal_or_a_file() {
    let _ns = Space::alone_in_guest();
    let logs =
        |query: &str| api::call("GET", &format!("{}/proxy/logs/?{query}", api::node_path(guest::NAME)), &Value::Null);
    assert!(logs("query=talker").1.contains("set enableSystemLogQuery"));
    guest::restart_agent("{featureGates: {NodeLogQuery: true}, enableSystemLogQuery: true}", "");
    guest::run(
        "systemd-run --unit=talker sh -c 'echo one; echo two; echo three; sleep 9'; echo filed >/var/log/quiet.log",
    );
    until("the journal", || logs("query=talker").1.contains(": three"));
    let (_, matching) = logs("query=talker&pattern=%5Etwo");
    assert!(matching.contains(": two") && !matching.contains("three"), "{matching}");
    assert_eq!(logs("query=talker&tailLines=1").1.lines().count(), 1);
    assert!(!logs("query=talker&untilTime=2020-01-01T00:00:00Z").1.contains("three"));
    assert_eq!([logs("query=quiet").1, logs("query=/quiet.log").1], ["filed\n"; 2]);
    assert_eq!(logs("query=/../../etc/passwd").0, 403);
    assert!(logs("query=nobody").1.contains("log not found"));
}
