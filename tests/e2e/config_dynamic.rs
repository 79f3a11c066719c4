//! The config controller: changes, trials and rollbacks.

use crate::config::HEADER;
use crate::harness::agent::Signal;
use crate::harness::*;

const CONFIG_MAPS: &str = "/api/v1/namespaces/keelet-system/configmaps";
const ANNOTATION: &str = "keelet.io/config-status";
const SHORT_TRIAL: &str = "2s";
const ENDLESS_TRIAL: &str = "1h";

/// `node-a` with dynamic configuration, and with a pod that nothing may disturb.
struct Dynamic {
    dir: tempfile::TempDir,
    container: Value,
    _unlabel: Afterwards,
    ns: Space,
}

impl Dynamic {
    fn new() -> Self {
        let ns = Space::alone();
        sh("kubectl apply -f packaging/dynamic-config-rbac.yaml");
        let container = main_status(&ns.run("p", ""))["containerID"].clone();
        let _unlabel = Afterwards(format!("kubectl label node {NODE} keelet.io/config-"));
        let node = Self { dir: tempfile::tempdir().unwrap(), container, _unlabel, ns };
        node.restart(SHORT_TRIAL);
        node.await_state([""; 3], "Local");
        node
    }

    /// With `good` as last-known-good.
    fn proven() -> Self {
        let node = Self::new();
        node.assign("good", "maxPods: 77");
        node.await_state(["good"; 3], "LastKnownGood");
        node
    }

    fn flags(&self, trial: &str) -> String {
        format!("--dynamic-config-dir={} --config-trial-duration={trial}", self.dir.path().display())
    }

    fn restart(&self, trial: &str) {
        agent::restart("", &self.flags(trial));
    }

    /// The ConfigMaps of all tests share a namespace.
    fn full_name(&self, name: &str) -> String {
        format!("{}-{name}", self.ns.name)
    }

    fn path(&self, name: &str) -> String {
        format!("{CONFIG_MAPS}/{}", self.full_name(name))
    }

    /// Creates the ConfigMap, or edits it.
    fn assign(&self, name: &str, fields: &str) {
        let object =
            json!({"metadata": {"name": self.full_name(name)}, "data": {"kubelet": format!("{HEADER}{fields}")}});
        if api::call("PATCH", &self.path(name), &object).0 == 404 {
            api::create(CONFIG_MAPS, &object);
        }
        label(self.full_name(name).into());
    }

    /// Waits for the assigned, active and last-known-good names, and for the condition's reason. Returns the error.
    #[track_caller]
    fn await_state(&self, names: [&str; 3], reason: &str) -> String {
        let wanted = names.map(|name| if name.is_empty() { Value::Null } else { self.full_name(name).into() });
        wait_for(&format!("{names:?} and {reason}"), || {
            let node = api::node();
            let status: Value = text(&node["metadata"]["annotations"][ANNOTATION]).parse().ok()?;
            let names = ["assigned", "active", "lastKnownGood"].map(|role| status[role]["name"].clone());
            let is_there = names == wanted && condition(&node, "KubeletConfigOk")["reason"] == reason;
            is_there.then(|| assert_eq!(holds(&node, "KubeletConfigOk"), status["error"] == ""))?;
            Some(text(&status["error"]).into())
        })
    }

    /// Waits for the fall back to `good`, with its event.
    #[track_caller]
    fn await_rollback(&self, name: &str, cause: &str) {
        let error = self.await_state([name, "good", "good"], "RolledBack");
        assert!(error.contains(cause), "{error}");
        assert_eq!(find_event("default", "KubeletConfigRolledBack", &error).unwrap()["type"], "Warning");
        await_max_pods("77");
        self.assert_pod_is_untouched();
    }

    #[track_caller]
    fn assert_pod_is_untouched(&self) {
        until("the node's API", || api::from_node("/healthz") == "ok");
        assert_eq!(self.ns.exec("p", "echo alive"), "alive");
        assert_eq!(main_status(&self.ns.ready("p"))["containerID"], self.container);
    }
}

fn label(name: Value) {
    api::patch(&api::node_path(NODE), &json!({"metadata": {"labels": {"keelet.io/config": name}}}));
}

#[track_caller]
fn await_max_pods(count: &str) {
    until(&format!("room for {count} pods"), || api::node()["status"]["capacity"]["pods"] == count);
}

fn version(object: &Value) -> u64 {
    text(&object["metadata"]["resourceVersion"]).parse().unwrap()
}

#[test]
fn a_change_is_announced_tried_edited_and_taken_back() {
    let node = Dynamic::proven();
    await_max_pods("77");
    let announced = version(&find_event("default", "KubeletConfigChanged", &node.full_name("good")).unwrap());
    until("a start after the event", || {
        let starts = api::get("/api/v1/events?fieldSelector=reason=Starting,involvedObject.name=node-a");
        items(&starts["items"]).iter().any(|start| version(start) > announced)
    });
    let metric = format!(
        "kubelet_node_config_last_known_good{{node_config_resource_version=\"{}\"",
        version(&api::get(&node.path("good")))
    );
    assert!(text(&api::from_node("/metrics")).contains(&metric));
    assert_eq!(sh(&format!("{KEELET} config {} | jq .maxPods", node.flags(SHORT_TRIAL))), "77");

    node.assign("good", "maxPods: 78");
    await_max_pods("78");
    sh("kubectl apply -f packaging/dynamic-config-example.yaml");
    label("example".into());
    await_max_pods("150");
    until("the proxier's new period", || fetch("127.0.0.1:10249/configz").contains(r#""syncPeriod":"1m0s""#));
    until("the trial's end", || condition(&api::node(), "KubeletConfigOk")["reason"] == "LastKnownGood");
    label(Value::Null);
    node.await_state([""; 3], "Local");
    await_max_pods("250");
    node.assert_pod_is_untouched();

    agent::restart("", "");
    until("the status to go with the feature", || {
        let shown = api::node();
        condition(&shown, "KubeletConfigOk").is_null() && shown["metadata"]["annotations"][ANNOTATION].is_null()
    });
}

#[test]
fn an_unusable_config_map_changes_nothing() {
    let node = Dynamic::proven();
    let pid = agent::pid();
    for (name, fields, cause) in [
        ("syntax", "maxPods: [1", "line"),
        ("range", "imageGCHighThresholdPercent: 140", "line 3: imageGCHighThresholdPercent: must be"),
        ("auth", "authorization: {mode: AlwaysAllow}", "line 3: authorization.mode: only the node's own"),
    ] {
        node.assign(name, fields);
        let error = node.await_state([name, "good", "good"], "Refused");
        assert!(error.contains(cause), "{error}");
    }
    label(node.full_name("absent").into());
    node.await_state(["absent", "good", "good"], "NotFound");

    sh("kubectl delete -n keelet-system rolebinding keelet-config-reader");
    until("the loss of the right", || {
        !attempt("kubectl --kubeconfig=/etc/kubernetes/kubelet.conf auth can-i -n keelet-system list configmaps", b"")
            .status
            .success()
    });
    label(node.full_name("good").into());
    assert!(node.await_state(["good"; 3], "Unreadable").contains("RBAC"));
    sh("kubectl apply -f packaging/dynamic-config-rbac.yaml");
    node.await_state(["good"; 3], "LastKnownGood");

    api::delete(&node.path("good"));
    node.await_state(["good"; 3], "NotFound");
    assert_eq!(agent::pid(), pid);
}

#[test]
fn what_fails_its_trial_is_rolled_back_until_it_is_edited_or_reassigned() {
    let node = Dynamic::proven();
    node.restart(ENDLESS_TRIAL);
    for (name, fields, cause) in [
        ("port", "healthzPort: 2379", "cannot listen on 127.0.0.1:2379"),
        ("threshold", "evictionHard: {memory.available: 99.9%}", "memory.available"),
        ("everything", "kubeReserved: {memory: 1Ei}", "leave no memory"),
    ] {
        node.assign(name, fields);
        node.await_rollback(name, cause);
    }

    // This leaves pods less than the one that runs needs. As a limit, it would kill that.
    let memory: u64 = text(&api::node()["status"]["capacity"]["memory"]).trim_end_matches("Ki").parse().unwrap();
    node.assign("tight", &format!("kubeReserved: {{memory: {}Ki}}", memory - 8));
    node.await_rollback("tight", "allocatableMemory.available");
    assert!(!holds(&api::node(), "MemoryPressure"));

    node.assign("tight", "maxPods: 5");
    node.await_state(["tight", "tight", "good"], "OnTrial");
    agent::send(Signal::KILL);
    node.await_rollback("tight", "crashed");
    node.restart(ENDLESS_TRIAL);
    assert_eq!(api::from_node("/configz")["kubeletconfig"]["maxPods"], 77);

    label(node.full_name("good").into());
    node.await_state(["good"; 3], "LastKnownGood");
    label(node.full_name("tight").into());
    node.await_state(["tight", "tight", "good"], "OnTrial");
}

#[test]
fn what_never_finishes_starting_is_rolled_back() {
    let node = Dynamic::proven();
    node.assign("hasty", "runtimeRequestTimeout: 1ns");
    node.await_rollback("hasty", "did not finish starting");
}

#[test]
fn what_answers_questions_but_starts_no_sandbox_is_rolled_back() {
    let node = Dynamic::proven();
    let _slow = crate::faults::wrap_runc(r#"[[ " $* " != *" create "* ]] || sleep 5"#);
    node.assign("hasty", "runtimeRequestTimeout: 2s");
    node.await_rollback("hasty", "no sandbox starts under it");
    until("the trial's sandboxes to go", || cri::processes("keelet-system").is_empty());
}

#[test]
fn a_last_known_good_that_can_no_longer_start_gives_way_to_the_local_files() {
    let node = Dynamic::new();
    node.assign("good", "maxPods: 77\nhealthzPort: 10289");
    node.await_state(["good"; 3], "LastKnownGood");
    agent::stop(Signal::TERM);
    let _squatter = std::net::TcpListener::bind("127.0.0.1:10289").unwrap();
    agent::start("", &node.flags(SHORT_TRIAL));
    assert!(node.await_state(["good", "", "good"], "Refused").contains("can no longer start on it"));
    await_max_pods("250");
    node.assert_pod_is_untouched();
}

#[test]
fn a_restart_a_power_cut_and_an_outage_are_not_held_against_a_trial() {
    let node = Dynamic::new();
    node.ns.run("second", "");
    node.restart(ENDLESS_TRIAL);
    node.assign("small", "maxPods: 1\nhealthzPort: 10288");
    node.await_state(["small", "small", ""], "OnTrial");
    let start = |trial| {
        agent::launch("", &format!("{KEELET} --config={} {} {}", agent::CONFIG, agent::IN_CLUSTER, node.flags(trial)));
        until("health on the assigned port", || fetch("127.0.0.1:10288/healthz") == "ok");
    };

    let outage = cut_off("reject with tcp reset");
    agent::stop(Signal::TERM);
    start(ENDLESS_TRIAL);
    // All that tells a power cut from a crash is the kernel's new boot ID.
    agent::stop(Signal::KILL);
    let record = node.dir.path().join("assigned.json").display().to_string();
    sh(&format!("id=$(cat /proc/sys/kernel/random/boot_id); grep -q $id {record}; sed -i s/$id/earlier/ {record}"));
    start(SHORT_TRIAL);
    until("the trial to pass", || node.dir.path().join("last-known-good.json").exists());
    drop(outage);

    node.await_state(["small"; 3], "LastKnownGood");
    node.assert_pod_is_untouched();
    assert_eq!(node.ns.exec("second", "echo alive"), "alive");
}
