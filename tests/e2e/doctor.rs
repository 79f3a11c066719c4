//! `keelet doctor`.

use crate::harness::agent::{CONFIG, IN_CLUSTER};
use crate::harness::*;

/// The exit code, and the findings of one level.
fn doctor(flags: &str, level: &str) -> (i32, String) {
    let output = attempt(&format!("{KEELET} doctor --config={CONFIG} {IN_CLUSTER} -o json {flags}"), b"");
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let findings = items(&report["findings"]);
    assert!(findings.iter().all(|finding| finding["level"] == "ok" || !text(&finding["remedy"]).is_empty()));
    let of_level: Value = findings.iter().filter(|finding| finding["level"] == level).cloned().collect();
    (output.status.code().unwrap(), of_level.to_string())
}

#[test]
fn it_names_what_stands_in_the_way_and_changes_nothing() {
    let ns = Space::alone();
    let root = sh("mktemp -d");
    assert_eq!(doctor(&format!("--proxy-config=scripts/proxy.yaml --root-dir={root}"), "blocker"), (0, "[]".into()));
    assert_eq!(sh(&format!("ls -A {root}")), "");
    assert!(sh(&format!("{KEELET} doctor --config={CONFIG}")).ends_with("can be switched, and switched back."));

    sh(&format!(
        "sed 's/^conntrack/mode: ipvs\\nipvs: {{scheduler: nosuch}}\\n&/' scripts/proxy.yaml >{root}/proxy.yaml"
    ));
    for (flags, cause) in [
        ("--memory-manager-policy=Static --reserved-memory=0:memory=1Mi", "must have 100Mi"),
        ("--container-runtime-endpoint=unix:///run/absent.sock", "absent.sock"),
        ("--system-reserved=memory=9Ti", "no memory"),
        (&format!("--proxy-config={root}/proxy.yaml"), "ip_vs_nosuch"),
    ] {
        let (code, blockers) = doctor(flags, "blocker");
        assert!(code == 1 && blockers.contains(cause), "{flags}: {code} {blockers}");
    }

    let path = format!("{MANIFESTS}/{}.yaml", ns.name);
    let _manifest = Afterwards(format!("rm {path}"));
    std::fs::write(&path, ns.manifest("s", "").to_string()).unwrap();
    let running = ns.ready("s-node-a");
    let uid = &running["metadata"]["annotations"]["kubernetes.io/config.hash"];
    let (code, one_way) = doctor("", "one-way");
    assert!(code == 2 && one_way.contains(&format!("uid: {}", text(uid))), "{one_way}");
    std::fs::write(&path, ns.manifest("s", &format!("metadata: {{uid: {uid}}}")).to_string()).unwrap();
    assert_eq!(doctor("", "one-way"), (0, "[]".into()));

    let volumes = "[{name: a, glusterfs: {endpoints: e, path: p}}, {name: b, rbd: {monitors: [m], image: i}}]";
    ns.pod("p", &format!("spec: {{nodeName: {NODE}, volumes: {volumes}}}"));
    assert!(doctor("", "blocker").1.contains("does not support glusterfs volumes"));
    assert!(doctor("", "one-way").1.contains("no RBD plugin"));
    assert_eq!(main_status(&ns.ready("s-node-a")), main_status(&running));
}

/// containerd 2 tells its driver, which keelet then follows.
#[test]
fn another_cgroup_driver_is_a_blocker_unless_the_runtime_tells_its_own() {
    let _ns = Space::alone();
    let (code, blockers) = doctor("--cgroup-driver=systemd", "blocker");
    if cri::containerd_version().starts_with("1.") {
        assert!(code == 1 && blockers.contains("different drivers"), "{code} {blockers}");
    } else {
        assert_eq!((code, blockers.as_str()), (0, "[]"));
    }
}

#[test]
fn without_flags_it_judges_the_running_agents_node() {
    let ns = Space::alone();
    ns.pod("p", &format!("spec: {{nodeName: {NODE}, volumes: [{{name: a, glusterfs: {{endpoints: e, path: p}}}}]}}"));
    let report = |wanted: &str| {
        let output = attempt(&format!("cd /; {KEELET} doctor"), b"");
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.code() == Some(1) && report.contains(wanted), "{report}");
    };
    report("does not support glusterfs volumes");
    agent::stop(agent::Signal::TERM);
    report("no kubelet or keelet is running");
}
