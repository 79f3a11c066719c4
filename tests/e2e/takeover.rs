//! Taking a live node over from upstream's kubelet, and handing it back. `services/handover.rs` has kube-proxy.

use crate::harness::agent::{CONFIG, IN_CLUSTER, Signal};
use crate::harness::*;

const EXCLUSIVE_CPUS: &str = "{cpuManagerPolicy: static, reservedSystemCPUs: '0'}";
/// The kubelet restarts such a container if its checkpoint lacks the sizes.
const TOUCHY: &str = "
    resources: {limits: {memory: 64Mi}}
    resizePolicy: [{resourceName: memory, restartPolicy: RestartContainer}]
    volumeMounts: [{name: v, mountPath: /v}]
    spec:
      volumes: [{name: v, secret: {secretName: s}}]
      initContainers: [{name: init, run: 'true'}, {name: side, restartPolicy: Always}]";

pub fn switch_to_kubelet(changes: &str) {
    agent::stop(Signal::TERM);
    agent::launch(changes, &format!("kubelet --config={CONFIG} {IN_CLUSTER}"));
    agent::await_health();
}

/// Returns once the agent has worked through a new pod, and so has seen the old ones.
fn let_it_settle(ns: &Space, name: &str) {
    assert_eq!(ns.output(name, "run: echo ran"), "ran");
}

#[test]
fn pods_notice_neither_the_takeover_nor_the_way_back() {
    let ns = Space::alone();
    let path = |name: &str| format!("{MANIFESTS}/{}-{name}.yaml", ns.name);
    let write = |name: &str, short: &str| std::fs::write(path(name), ns.manifest(name, short).to_string()).unwrap();
    let _files = Afterwards(format!("rm -f {}", path("*")));
    switch_to_kubelet(EXCLUSIVE_CPUS);
    ns.create("secrets", "s", "stringData: {key: value}");
    ns.pod("old", TOUCHY);
    ns.pod("pinned", "resources: {limits: {cpu: 1, memory: 64Mi}}");
    ["kept", "touched", "edited"].iter().for_each(|name| write(name, "env: [{name: A, value: one}]"));
    let mirror = |name: &str| ns.ready(&format!("{name}-{NODE}"));
    let mirrors = || ["kept", "touched"].map(|name| mirror(name)["metadata"]["uid"].take());
    let uid = ns.ready("old")["metadata"]["uid"].take();
    let edited = mirror("edited");
    let cpus = || sh(&format!("grep Cpus_allowed_list /proc/{}/status", cri::pid_of(&ns.ready("pinned"))));
    let mounts = || sh(&format!("grep {} /proc/self/mountinfo", text(&uid)));
    let before = (mirrors(), cpus(), mounts());
    let running = cri::processes(&ns.name);

    agent::stop(Signal::TERM);
    write("touched", "env: [{name: A, value: one}]");
    write("edited", "env: [{name: A, value: two}]");
    agent::start(EXCLUSIVE_CPUS, "");
    ns.wait("edited-node-a", "its successor", |pod| holds(pod, "Ready") && pod["spec"] != edited["spec"]);
    std::fs::remove_file(path("edited")).unwrap();
    ns.gone("edited-node-a");
    ns.run("new", TOUCHY);
    // From here on, only the record ties the manifest to the kubelet's UID.
    sh(&format!("touch {}", path("kept")));
    agent::restart(EXCLUSIVE_CPUS, "");
    let_it_settle(&ns, "first");
    let now = cri::processes(&ns.name);
    assert_eq!(running.iter().filter(|(id, pid)| now.get(*id) != Some(pid)).count(), 2, "all but the edited pod stay");
    assert_eq!((mirrors(), cpus(), mounts()), before);

    switch_to_kubelet(EXCLUSIVE_CPUS);
    let_it_settle(&ns, "second");
    stays("the processes", 3, || cri::processes(&ns.name) == now);
    assert_eq!((mirrors(), cpus(), mounts()), before);
    ns.remove("new");
}
