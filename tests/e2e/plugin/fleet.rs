//! An operator's whole way, over both nodes: to keelet, through two roll-outs, and back.

use super::*;

const KEELET_IMAGE: &str = "localhost:5000/keelet:1";
const DYNAMIC_CONFIG: &str = "--dynamic-config-dir=/var/lib/kubelet/dynamic-config --config-trial-duration=2s";

/// `node-b` as kubeadm sets a node up, with upstream's kubelet and no trace of keelet, until this is dropped.
struct KubeletGuest(Space);

impl KubeletGuest {
    fn new() -> Self {
        let ns = Space::in_guest_of_idle_cluster();
        let flags = "--config=/var/lib/kubelet/config.yaml --kubeconfig=/etc/kubernetes/kubelet.conf";
        let unit = format!(
            "[Service]\nEnvironment=\"KUBELET_CONFIG_ARGS={flags}\" KUBELET_KUBECONFIG_ARGS=\n\
             ExecStart={} $KUBELET_CONFIG_ARGS\nRestart=always\n[Install]\nWantedBy=multi-user.target\n",
            guest::KUBELET
        );
        guest::write("/usr/lib/systemd/system/kubelet.service", &unit);
        guest::run(
            "systemctl stop agent; mv /usr/local/bin/keelet /root; systemctl daemon-reload; systemctl start kubelet",
        );
        Self(ns)
    }
}

impl Drop for KubeletGuest {
    fn drop(&mut self) {
        attempt("kubectl label nodes --all keelet.io/config- keelet.io/previous-config-", b"");
        let restored = guest::attempt(
            "systemctl stop kubelet; mv /root/keelet /usr/local/bin; keelet deactivate; systemctl disable --now kubelet
             rm -rf /usr/lib/systemd/system/kubelet.service /etc/default/keelet /var/lib/kubelet/dynamic-config
             systemctl daemon-reload; systemctl start agent",
        );
        let is_restored = std::thread::spawn(agent::restore).join().is_ok();
        assert!((restored.is_ok() && is_restored) || std::thread::panicking(), "{restored:?}");
    }
}

/// The build under test is not static, so its image has the libraries too.
fn push_image() {
    sh(&format!(
        "program=$(mktemp); strip -o $program {KEELET}
         libraries=$(ldd $program | grep -o '/[^ ]*' | sed 's/.*/&=&/')
         scripts/image {KEELET_IMAGE} {{}} $program=/usr/local/bin/keelet $libraries; rm $program"
    ));
}

fn max_pods() -> [Value; 2] {
    [NODE, guest::NAME].map(|name| api::get(&api::node_path(name))["status"]["capacity"]["pods"].take())
}

#[test]
fn a_fleet_is_switched_configured_questioned_and_switched_back() {
    let KubeletGuest(ns) = &KubeletGuest::new();
    push_image();
    agent::restart("", &format!("--dynamic-config-dir={} --config-trial-duration=2s", sh("mktemp -d")));
    await_saying("status node-b", &["Ready", "kubelet"]);
    let container = || main_status(&ns.ready("p"))["containerID"].clone();
    ns.pod("p", "");
    let before = (container(), max_pods());

    let image = format!("--image={KEELET_IMAGE}");
    assert_says(&plugin(&format!("switch --all {image} --dry-run")), &["Batch 1 would switch to keelet: node-b\n"]);
    let doctor = failing_plugin(&format!("doctor node-b {image} -- --cpu-manager-policy=such --port=none"));
    assert_says(&doctor, &["BLOCKER", "cpuManagerPolicy", "--port", "Cannot be switched as they are: node-b"]);
    let began = guest::run("date -u +%FT%TZ");
    // The doctor passes this one, but the guest's shell has that port.
    let failure = failing_plugin(&format!("switch node-b {image} -- --read-only-port=23"));
    assert_says(&failure, &["did not come up under keelet", "Address already in use", "halted at node-b"]);
    assert_says(&failure, &["gone back to the kubelet, and is Ready"]);
    let ready = condition(&api::get(&api::node_path(guest::NAME)), "Ready").clone();
    assert!(ready["status"] == "True" && text(&ready["lastHeartbeatTime"]) > began.as_str(), "{ready} since {began}");
    guest::run("test ! -e /etc/default/keelet");
    let switched = plugin(&format!("switch --all {image} -- {DYNAMIC_CONFIG}"));
    assert_says(&switched, &["node-b is Ready under keelet", "Nodes that run keelet: 2 of 2"]);
    assert_says(&plugin("logs node-b"), &["starting version="]);

    create_config("good", "maxPods: 77");
    create_config("bad", "evictionHard: {memory.available: 99%}");
    let rolled = plugin("config rollout good --all");
    assert_says(
        &rolled,
        &["Canary, with 0 of 2 passed: node-a", "Wave, with 1 of 2 passed: node-b", "passed its trial on 2 nodes"],
    );
    until("both nodes' capacity", || max_pods() == ["77", "77"]);
    let halted = failing_plugin("config rollout bad -l keelet.io/config=good");
    assert_says(&halted, &["node-a has failed: RolledBack", "memory.available", "1 failed, 0 passed, 1 untouched"]);
    assert_says(&plugin("status"), &["good (bad: RolledBack)", "ConfigNotUsed"]);
    assert_says(&plugin("config undo bad"), &["node-a to good", "undone on 1 node"]);
    assert_eq!(sh("kubectl get nodes -l keelet.io/config=good -o name | xargs"), "node/node-a node/node-b");

    ns.pod("web", LACKS_A_SECRET);
    await_saying("explain", &["Volume: 1 pod", &format!("{}/web (node-b", ns.name), "secret \"tls\" not found"]);
    // A node remembers one step, and the canary has taken that.
    let second_step = failing_plugin("config undo good");
    assert_says(&second_step, &["node-b to its own files", "no roll-out has recorded what these had before: node-a"]);
    sh(&format!("kubectl label node {NODE} keelet.io/config-"));

    assert_says(&plugin(&format!("switch node-b --back {image}")), &["node-b is Ready under the kubelet"]);
    until("the nodes' own capacity", || max_pods() == before.1);
    assert_eq!(container(), before.0);
    assert!(condition(&api::get(&api::node_path(guest::NAME)), "KubeletConfigOk").is_null());
    assert_eq!(guest::run("find /etc /usr/local/bin -name 'keelet-switch*' -o -name '11-keelet*'"), "");
    until("the end of the plugin's pods", || api::get("/api/v1/namespaces/kube-system/pods")["items"] == json!([]));
}
