//! The CPU, memory and topology managers on a machine with two NUMA nodes and hyper-threads, beside the kubelet's.

use crate::devices::Plugin;
use crate::dra::Driver;
use crate::harness::*;

const POLICIES: &str = "{cpuManagerPolicy: static, reservedSystemCPUs: '0', topologyManagerPolicy: single-numa-node, \
    memoryManagerPolicy: Static, reservedMemory: [{numaNode: 0, limits: {memory: 100Mi}}]}";
const GPU: &str = "test.example/gpu";

/// Every container prints its CPUs, its memory's nodes and its devices, again and again.
const REPORT: &str = "trap exit TERM; while :; do read cpus </sys/fs/cgroup/cpuset.cpus.effective; \
    read mems </sys/fs/cgroup/cpuset.mems.effective; echo $cpus $mems $DEVICES $DEVICE_d0; sleep 5 & wait; done";

/// The pods and their containers, in the order of admission.
const CONTAINERS: [(&str, &str); 4] = [("aligned", "main"), ("rest", "thread"), ("rest", "core"), ("rest", "spill")];
/// The device pulls its pod to node 1. The others take the reserved CPU's sibling, a whole core, and what is left.
const PLACES: [&str; 4] = ["4-5 1 c nic", "1 0", "2-3 0", "6 1"];

fn start_pods(ns: &Space) {
    let aligned = json!({
        "run": REPORT,
        "resources": {"limits": {"cpu": 2, "memory": "64Mi", GPU: 1}, "claims": [{"name": "c"}]},
        "spec": {"resourceClaims": [{"name": "c", "resourceClaimName": "c"}]},
    });
    ns.run("aligned", &aligned.to_string());
    let containers = [("thread", 1), ("core", 2), ("spill", 1)].map(
        |(name, cpu)| json!({"name": name, "run": REPORT, "resources": {"limits": {"cpu": cpu, "memory": "32Mi"}}}),
    );
    ns.run("rest", &json!({"spec": {"containers": containers}}).to_string());
}

/// Looks only at lines that are printed from now on, and fails if a container has been restarted.
#[track_caller]
fn assert_places(ns: &Space) {
    let logs = |(pod, container)| ns.logs(pod, &format!("container={container}"));
    let before = CONTAINERS.map(|container| logs(container).lines().count());
    let next =
        |index: usize| wait_for("a report", || logs(CONTAINERS[index]).lines().nth(before[index]).map(String::from));
    assert_eq!([0, 1, 2, 3].map(next), PLACES);
    for pod in ["aligned", "rest"] {
        assert!(items(&ns.ready(pod)["status"]["containerStatuses"]).iter().all(|one| one["restartCount"] == 0));
    }
}

#[test]
fn pods_are_placed_as_the_kubelet_places_them_and_stay_there_under_either_agent() {
    beside_the_last_tests(place_pods_and_change_the_agent);
}

fn place_pods_and_change_the_agent() {
    guest::give_two_numa_nodes();
    let ns = Space::alone_in_guest();
    let plugin = Plugin::listen(&guest::plugin_socket("gpu"), GPU, false);
    // Of several devices that would do, the kubelet takes any.
    plugin.sick.send_replace("ab");
    let driver = Driver::start(&ns, "nic", "v1");
    driver.create_claim(&ns);
    let switch_to = |agent| {
        let watches = plugin.count("ListAndWatch");
        guest::restart_as(agent, POLICIES, "");
        until("the plugin's registration", || plugin.count("ListAndWatch") > watches);
        until("its devices", || api::get(&api::node_path(guest::NAME))["status"]["allocatable"][GPU] == "1");
        if agent == guest::KUBELET {
            driver.republish_slice_after_wipe(&ns);
        }
    };
    let remove_pods = || {
        ["rest", "aligned"].iter().for_each(|pod| ns.remove(pod));
        assert_eq!(driver.prepared(), [""; 0]);
    };

    switch_to("keelet");
    for (round, successor) in [("there", guest::KUBELET), ("back", "keelet")] {
        start_pods(&ns);
        assert_places(&ns);
        switch_to(successor);
        // The new agent has seen the old pods once it refuses one that would fit only where they are.
        let refused = ns.finish(
            round,
            &format!("{{resources: {{limits: {{cpu: 2, memory: 32Mi}}}}, spec: {{nodeName: {}}}}}", guest::NAME),
        );
        assert_eq!(refused["status"]["phase"], "Failed");
        assert_places(&ns);
        assert_eq!(driver.prepared(), ["c"]);
        remove_pods();
    }
}
