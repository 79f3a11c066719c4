//! Device plugins, exclusive CPUs, and the PodResources API that tells of both.

use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use futures::StreamExt;
use tokio::sync::watch;

use crate::harness::agent::Signal;
use crate::harness::grpc::{self, contains, field, first_fields, pod_resources};
use crate::harness::*;

const DIR: &str = "/var/lib/kubelet/device-plugins";

/// Offers the devices a, b and c, prefers them in reverse, and names a container's in `$DEVICES`. It ends when dropped.
pub struct Plugin {
    /// The letters of the devices that are not healthy.
    pub sick: watch::Sender<&'static str>,
    calls: Arc<Mutex<Vec<String>>>,
    _server: tokio::runtime::Runtime,
}

impl Plugin {
    fn start(resource: &str, allocate_hangs: bool) -> Self {
        let socket = resource.replace('/', "-");
        let plugin = Self::listen(&format!("{DIR}/{socket}"), resource, allocate_hangs);
        register("v1beta1", &socket, resource).unwrap();
        plugin
    }

    pub fn listen(socket: &str, resource: &str, allocate_hangs: bool) -> Self {
        let sick = watch::Sender::new("");
        let calls = Arc::new(Mutex::new(Vec::new()));
        let health = sick.subscribe();
        let log = calls.clone();
        let resource = resource.to_owned();
        let server = grpc::serve(socket, move |path, question| {
            let method = path.rsplit('/').next().unwrap();
            log.lock().unwrap().push(method.into());
            let mut health = health.clone();
            health.mark_changed();
            match method {
                "ListAndWatch" => futures::stream::unfold(health, async |mut health| {
                    health.changed().await.ok()?;
                    let sick = *health.borrow();
                    Some((["a", "b", "c"].map(|id| device(id, !sick.contains(id))).concat(), health))
                })
                .boxed(),
                "Allocate" if allocate_hangs => futures::stream::pending().boxed(),
                _ => grpc::once(answer(method, question, &resource)),
            }
        });
        Self { sick, calls, _server: server }
    }

    pub fn count(&self, method: &str) -> usize {
        self.calls.lock().unwrap().iter().filter(|call| *call == method).count()
    }
}

/// The device a is on NUMA node 0, and the others on node 1, which the machine need not have.
fn device(id: &str, is_healthy: bool) -> Vec<u8> {
    let topology = field(1, [0x08, u8::from(id != "a")]);
    field(1, [field(1, id), field(2, if is_healthy { "Healthy" } else { "Unhealthy" }), field(3, topology)].concat())
}

fn answer(method: &str, question: &[u8], resource: &str) -> Vec<u8> {
    match method {
        "GetInfo" => [field(1, "DevicePlugin"), field(2, resource), field(4, "v1beta1")].concat(),
        "GetDevicePluginOptions" => vec![0x08, 1, 0x10, 1],
        "GetPreferredAllocation" => field(1, ["c", "b", "a"].map(|id| field(1, id)).concat()),
        "Allocate" => {
            let ids = first_fields(&first_fields(question)[0]).concat();
            let node = [field(1, "/dev/widget"), field(2, "/dev/zero"), field(3, "r")].concat();
            field(1, [field(1, [field(1, "DEVICES"), field(2, ids)].concat()), field(3, node)].concat())
        }
        _ => Vec::new(),
    }
}

fn register(version: &str, socket: &str, resource: &str) -> Result<Vec<u8>, String> {
    let request = [field(1, version), field(2, socket), field(3, resource)].concat();
    grpc::call(&format!("{DIR}/kubelet.sock"), "v1beta1.Registration/Register", &request)
}

#[track_caller]
fn await_counts(resource: &str, wanted: [&str; 2]) {
    until("the devices on the Node", || {
        ["capacity", "allocatable"].map(|list| api::node()["status"][list][resource].take()) == wanted
    });
}

fn wanting(resource: &str) -> String {
    format!("resources: {{limits: {{{resource}: '1'}}}}")
}

#[test]
fn containers_get_the_preferred_healthy_devices_and_give_them_back() {
    let ns = Space::new();
    let resource = "test.example/widget";
    let plugin = Plugin::start(resource, false);
    await_counts(resource, ["3", "3"]);
    plugin.sick.send_replace("b");
    await_counts(resource, ["3", "2"]);
    ns.run("one", &format!("{{{0}, spec: {{initContainers: [{{name: init, run: 'true', {0}}}]}}}}", wanting(resource)));
    ns.run("two", &wanting(resource));
    assert_eq!(
        ["one", "two"].map(|name| ns.exec(name, "head -c1 /dev/widget >/dev/null && echo $DEVICES")),
        ["c", "a"]
    );
    assert_eq!(plugin.count("PreStartContainer"), 3);

    let held = |id| [field(1, resource), field(2, id)].concat();
    assert!(
        contains(&pod_resources("List", &[]), &held("a"))
            && !contains(&pod_resources("GetAllocatableResources", &[]), &held("b"))
    );
    assert!(contains(&pod_resources("Get", &[field(1, "one"), field(2, &ns.name)].concat()), &held("c")));
    ns.remove("one");
    assert_eq!(ns.output("three", &format!("{{run: echo $DEVICES, {}}}", wanting(resource))), "c");
    drop(plugin);
    until("the problem", || explain("").contains("Problem: lost a device plugin"));
    await_counts(resource, ["3", "0"]);
}

#[test]
fn a_devices_health_is_in_the_status_of_its_container() {
    let ns = Space::alone();
    agent::restart("featureGates: {ResourceHealthStatus: true}", "");
    let resource = "test.example/ailing";
    let plugin = Plugin::start(resource, false);
    ns.run("p", &wanting(resource));
    for (sick, health) in [("", "Healthy"), ("c", "Unhealthy")] {
        plugin.sick.send_replace(sick);
        let wanted = json!([{"name": resource, "resources": [{"resourceID": "c", "health": health}]}]);
        ns.wait("p", health, |pod| main_status(pod)["allocatedResourcesStatus"] == wanted);
    }
}

#[test]
fn a_plugin_can_register_where_csi_drivers_do() {
    let ns = Space::new();
    let resource = "test.example/watched";
    let socket = "/var/lib/kubelet/plugins_registry/watched.sock";
    let _plugin = Plugin::listen(socket, resource, false);
    let _socket = Afterwards(format!("rm {socket}"));
    assert_eq!(ns.output("p", &format!("{{run: echo $DEVICES, {}}}", wanting(resource))), "c");
}

#[test]
fn a_plugin_that_hangs_or_lies_harms_only_its_own_resource() {
    let ns = Space::new();
    let stuck = Plugin::start("test.example/stuck", true);
    let _sound = Plugin::start("test.example/sound", false);
    let refusals = [
        ("v9", "s", "a.example/r", "v1beta1"),
        ("v1beta1", "../s", "a.example/r", "name"),
        ("v1beta1", "s", "cpu", "extended"),
    ];
    for (version, socket, resource, cause) in refusals {
        assert!(register(version, socket, resource).unwrap_err().contains(cause), "{cause}");
    }
    ns.pod("stuck", &wanting("test.example/stuck"));
    until("the call that hangs", || stuck.count("Allocate") > 0);
    ns.run("sound", &wanting("test.example/sound"));
    ns.remove("stuck");
}

#[test]
fn allocations_outlast_restarts_of_both_sides_and_a_damaged_checkpoint() {
    let ns = Space::alone();
    let resource = "test.example/lasting";
    let mut plugin = Plugin::start(resource, false);
    for (name, damage) in [("c", "true"), ("b", "true"), ("a", "echo x >>kubelet_internal_checkpoint")] {
        drop(plugin);
        agent::stop(Signal::KILL);
        sh(&format!("cd {DIR}; {damage}"));
        agent::start("", "");
        plugin = Plugin::start(resource, false);
        await_counts(resource, ["3", "3"]);
        ns.run(name, &wanting(resource));
    }
    ns.end_container("c");
    ns.wait("c", "a restart", |pod| main_status(pod)["restartCount"] == 1 && holds(pod, "Ready"));
    assert_eq!(["a", "b", "c"].map(|name| ns.exec(name, "echo $DEVICES")), ["a", "b", "c"]);
}

#[test]
fn a_guaranteed_container_gets_a_cpu_of_its_own() {
    let ns = Space::alone();
    let policy = "{cpuManagerPolicy: static, reservedSystemCPUs: '0'}";
    agent::restart(policy, "");
    let cpus = |name| ns.exec(name, "cd /sys/fs/cgroup; cat cpuset.cpus 2>/dev/null || cat cpuset/cpuset.cpus");
    ns.run("shared", "");
    let all = cpus("shared");
    ns.run("own", "resources: {limits: {cpu: '1', memory: 32Mi}}");
    let own: u8 = cpus("own").parse().unwrap();
    until("the others to leave its CPU", || cpus("shared") != all);
    assert!(
        ["-1", "max 100000"].contains(
            &ns.exec("own", "cd /sys/fs/cgroup; cat cpu.max 2>/dev/null || cat cpu/cpu.cfs_quota_us").as_str()
        )
    );

    let rest = cpus("shared");
    agent::restart(policy, "");
    ns.run("late", "");
    assert_eq!([cpus("own"), cpus("late")], [own.to_string(), rest]);
    assert!(pod_resources("Get", &[field(1, "own"), field(2, &ns.name)].concat()).ends_with(&field(3, [own])));
    ns.remove("own");
    until("the CPU to return", || cpus("shared") == all);

    // The kubelet starts only if no record of the static policy is left.
    agent::restart("", "");
    crate::takeover::switch_to_kubelet("");
    ns.run("last", "");
}

#[test]
fn devices_stay_assigned_through_a_takeover_and_the_way_back() {
    let ns = Space::alone();
    let resource = "example.com/heirloom";
    let plug_in = || {
        // An agent removes the plugins' sockets before it opens its own.
        until("the agent's socket", || UnixStream::connect(format!("{DIR}/kubelet.sock")).is_ok());
        let plugin = Plugin::listen(&format!("{DIR}/heirloom"), resource, false);
        let request = [field(1, "v1beta1"), field(2, "heirloom"), field(3, resource)].concat();
        grpc::call_as("localhost", &format!("{DIR}/kubelet.sock"), "v1beta1.Registration/Register", &request).unwrap();
        until("the agent's watch", || plugin.count("ListAndWatch") > 0);
        await_counts(resource, ["3", "3"]);
        plugin
    };
    let device_of_new = |name: &str| {
        ns.run(name, &wanting(resource));
        ns.exec(name, "echo $DEVICES")
    };
    crate::takeover::switch_to_kubelet("");
    let _plugin = plug_in();
    let first = device_of_new("first");
    let running = cri::processes(&ns.name);
    agent::restart("", "");
    let _plugin = plug_in();
    let second = device_of_new("second");
    crate::takeover::switch_to_kubelet("");
    let _plugin = plug_in();
    let mut all = [first, second, device_of_new("third")];
    all.sort();
    assert_eq!(all, ["a", "b", "c"]);
    assert_eq!(cri::processes(&ns.name).len(), 6);
    assert!(running.iter().all(|(id, pid)| cri::processes(&ns.name).get(id) == Some(pid)));
}

#[test]
fn cpus_memory_and_devices_come_from_one_numa_node_under_either_agent() {
    let ns = Space::alone();
    let policy = "{cpuManagerPolicy: static, reservedSystemCPUs: '0', topologyManagerPolicy: single-numa-node, \
                  memoryManagerPolicy: Static, reservedMemory: [{numaNode: 0, limits: {memory: 100Mi}}]}";
    let resource = "test.example/near";
    let pinned = || {
        let state: Value = std::fs::read_to_string("/var/lib/kubelet/memory_manager_state").unwrap().parse().unwrap();
        state["machineState"]["0"]["memoryMap"]["memory"]["reserved"].as_i64().unwrap() >> 20
    };
    agent::restart(policy, "");
    let plugin = Plugin::start(resource, false);
    plugin.sick.send_replace("bc");
    await_counts(resource, ["3", "1"]);
    ns.run("aligned", &format!("resources: {{limits: {{cpu: 1, memory: 64Mi, {resource}: 1}}}}"));
    assert_eq!((ns.exec("aligned", "echo $DEVICES").as_str(), pinned()), ("a", 64));
    let memory = field(4, [field(1, "memory"), vec![0x10, 0x80, 0x80, 0x80, 0x20], field(3, field(1, []))].concat());
    assert!(contains(&pod_resources("List", &[]), &memory));

    ns.remove("aligned");

    // The healthy devices are now on a NUMA node that has none of the memory.
    plugin.sick.send_replace("a");
    await_counts(resource, ["3", "2"]);
    let refused = ns.finish("apart", &format!("resources: {{limits: {{cpu: 10m, memory: 32Mi, {resource}: 1}}}}"));
    assert_eq!(refused["status"]["reason"], "TopologyAffinityError");
    assert!(text(&refused["status"]["message"]).contains(resource), "{refused}");

    // The kubelet starts only if the checkpoint is exactly what it would have computed.
    let small = |size| format!("resources: {{limits: {{cpu: 10m, memory: {size}Mi}}}}");
    ns.run("ours", &small(32));
    crate::takeover::switch_to_kubelet(policy);
    ns.run("theirs", &small(16));
    assert_eq!(pinned(), 48);
    agent::restart(policy, "");
    ns.run("last", &small(40));
    assert_eq!(pinned(), 88);
    ns.remove("theirs");
    until("the release of its memory", || pinned() == 72);
}
