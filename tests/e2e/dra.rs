//! Dynamic resource allocation, with the real scheduler and a driver of the tests' own.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use futures::StreamExt;
use prost::Message;
use tokio::sync::watch;

use crate::harness::agent::Signal;
use crate::harness::grpc::{self, contains, field, first_fields};
use crate::harness::*;

const API: &str = "/apis/resource.k8s.io/v1";
const CLAIMS: &str = "resource.k8s.io/v1/resourceclaims";
const CHECKPOINT: &str = "/var/lib/kubelet/dra_manager_state";
const WITH_CLAIM: &str =
    "{resources: {claims: [{name: c}]}, spec: {resourceClaims: [{name: c, resourceClaimName: c}]}}";

#[derive(Message)]
struct Claim {
    #[prost(string, tag = "1")]
    namespace: String,
    #[prost(string, tag = "2")]
    uid: String,
    #[prost(string, tag = "3")]
    name: String,
}

#[derive(Default)]
struct State {
    /// The names of the claims.
    prepared: BTreeSet<String>,
    /// A call of this method does its work, and then never answers.
    hanging: &'static str,
    calls: Vec<String>,
}

/// Offers the devices d0 and d1. A container with one gets the variable `DEVICE_d0` or `DEVICE_d1`, set to `tag`, and
/// the node `/dev/TAG`.
pub struct Driver {
    name: String,
    state: Arc<Mutex<State>>,
    /// The number of a `HealthStatus`, which is reported for both devices.
    health: watch::Sender<u8>,
    server: Option<tokio::runtime::Runtime>,
    _socket: Afterwards,
}

impl Driver {
    pub fn start(ns: &Space, tag: &str, version: &'static str) -> Self {
        let name = format!("{tag}.{}.example", ns.name);
        let device = |id| {
            let node = json!({"path": format!("/dev/{tag}"), "hostPath": "/dev/zero"});
            json!({"name": id, "containerEdits": {"env": [format!("DEVICE_{id}={tag}")], "deviceNodes": [node]}})
        };
        let spec =
            json!({"cdiVersion": "0.6.0", "kind": format!("{name}/device"), "devices": [device("d0"), device("d1")]});
        let save_spec = format!("mkdir -p /run/cdi; echo {} >/run/cdi/{name}.json", quoted(&spec.to_string()));
        let socket = if ns.node == NODE {
            sh(&save_spec);
            format!("/var/lib/kubelet/plugins_registry/{name}.sock")
        } else {
            guest::run(&save_spec);
            guest::plugin_socket(&name)
        };
        let selectors = format!("selectors: [{{cel: {{expression: 'device.driver == \"{name}\"'}}}}]");
        api::create(&format!("{API}/deviceclasses"), &json!({"metadata": {"name": name}, "spec": yaml(&selectors)}));

        let state = Arc::<Mutex<State>>::default();
        let health = watch::Sender::new(1);
        let server = grpc::serve(&socket, {
            let name = name.clone();
            let state = state.clone();
            let health = health.subscribe();
            move |path, question| match path.rsplit_once('/').unwrap() {
                (_, "GetInfo") => grpc::once(
                    [field(1, "DRAPlugin"), field(2, &name), field(4, format!("{version}.DRAPlugin"))].concat(),
                ),
                ("/v1alpha1.DRAResourceHealth", _) => reports(health.clone()),
                (service, method) if service == format!("/k8s.io.kubelet.pkg.apis.dra.{version}.DRAPlugin") => {
                    state.lock().unwrap().answer(&name, method, question)
                }
                _ => grpc::once(Vec::new()),
            }
        });
        let driver = Self { name, state, health, server: Some(server), _socket: Afterwards(format!("rm {socket}")) };
        driver.publish_slice(ns);
        driver
    }

    /// The kubelet deletes its node's slices soon after its start, and a driver then publishes its own again.
    pub fn republish_slice_after_wipe(&self, ns: &Space) {
        until("the kubelet to delete the slice", || !self.has_slice());
        self.publish_slice(ns);
    }

    fn publish_slice(&self, ns: &Space) {
        let name = &self.name;
        let pool = "pool: {name: p, generation: 1, resourceSliceCount: 1}, devices: [{name: d0}, {name: d1}]";
        let slice = format!("{{metadata: {{name: {name}}}, spec: {{driver: {name}, nodeName: {}, {pool}}}}}", ns.node);
        api::create(&format!("{API}/resourceslices"), &yaml(&slice));
    }

    pub fn prepared(&self) -> Vec<String> {
        self.state.lock().unwrap().prepared.iter().cloned().collect()
    }

    fn hang_in(&self, method: &'static str) {
        self.state.lock().unwrap().hanging = method;
    }

    fn count(&self, method: &str) -> usize {
        self.state.lock().unwrap().calls.iter().filter(|call| *call == method).count()
    }

    fn has_slice(&self) -> bool {
        !api::get(&format!("{API}/resourceslices/{}", self.name)).is_null()
    }

    /// A request of a claim, for one device.
    fn request(&self, name: &str) -> String {
        format!("{{name: {name}, exactly: {{deviceClassName: {}}}}}", self.name)
    }

    pub fn create_claim(&self, ns: &Space) {
        ns.create(CLAIMS, "c", &format!("spec: {{devices: {{requests: [{}]}}}}", self.request("r")));
    }
}

impl State {
    fn answer(&mut self, driver: &str, method: &str, question: &[u8]) -> grpc::Answers {
        self.calls.push(method.into());
        let mut response = Vec::new();
        for Claim { namespace, uid, name } in
            first_fields(question).iter().map(|bytes| Claim::decode(&bytes[..]).unwrap())
        {
            let mut devices = Vec::new();
            if method == "NodePrepareResources" {
                let claim = api::get(&format!("{API}/namespaces/{namespace}/resourceclaims/{name}"));
                for result in items(&claim["status"]["allocation"]["devices"]["results"])
                    .iter()
                    .filter(|result| result["driver"] == driver)
                {
                    let id = text(&result["device"]);
                    let device = [
                        field(1, text(&result["request"])),
                        field(2, "p"),
                        field(3, id),
                        field(4, format!("{driver}/device={id}")),
                    ];
                    devices.extend(field(1, device.concat()));
                }
                self.prepared.insert(name);
            } else {
                self.prepared.remove(&name);
            }
            response.extend(field(1, [field(1, uid), field(2, devices)].concat()));
        }
        if method == self.hanging { futures::stream::pending().boxed() } else { grpc::once(response) }
    }
}

fn reports(mut health: watch::Receiver<u8>) -> grpc::Answers {
    health.mark_changed();
    let next = async |mut health: watch::Receiver<u8>| {
        health.changed().await.ok()?;
        let status = *health.borrow();
        let report = |id| field(1, [field(1, [field(1, "p"), field(2, id)].concat()), vec![0x10, status]].concat());
        Some((["d0", "d1"].map(report).concat(), health))
    };
    futures::stream::unfold(health, next).boxed()
}

#[test]
fn each_container_gets_the_devices_of_its_requests_from_drivers_of_both_versions() {
    let ns = Space::new();
    let gpu = Driver::start(&ns, "gpu", "v1");
    let nic = Driver::start(&ns, "nic", "v1beta1");
    let requests = [gpu.request("gpu"), nic.request("nic")].join(", ");
    ns.create(
        "resource.k8s.io/v1/resourceclaimtemplates",
        "t",
        &format!("spec: {{spec: {{devices: {{requests: [{requests}]}}}}}}"),
    );
    ns.run(
        "p",
        "spec:
          resourceClaims: [{name: c, resourceClaimTemplateName: t}]
          containers:
          - {name: both, resources: {claims: [{name: c}]}}
          - {name: one, resources: {claims: [{name: c, request: nic}]}}
          - {name: none}",
    );
    let script = "'for name in gpu nic; do head -c1 /dev/$name >/dev/null 2>&1 && echo -n $name; done; true'";
    assert_eq!(
        ["both", "one", "none"].map(|name| ns.kubectl(&format!("exec p -c {name} -- sh -c {script}"))),
        ["gpunic", "nic", ""]
    );
    let listed = grpc::pod_resources("Get", &[field(1, "p"), field(2, &ns.name)].concat());
    assert!(contains(&listed, &[field(2, &gpu.name), field(3, "p")].concat()));
    assert_eq!([gpu.prepared().len(), nic.prepared().len()], [1, 1]);
    ns.remove("p");
    assert_eq!([gpu.prepared().len(), nic.prepared().len()], [0, 0]);
}

#[test]
fn a_driver_that_hangs_holds_up_only_its_own_pods_and_their_end() {
    let ns = Space::new();
    let stuck = Driver::start(&ns, "stuck", "v1");
    let sound = Driver::start(&ns, "sound", "v1");
    stuck.hang_in("NodePrepareResources");
    ns.create(CLAIMS, "other", &format!("spec: {{devices: {{requests: [{}]}}}}", stuck.request("r")));
    ns.pod("stuck", "spec: {resourceClaims: [{name: c, resourceClaimName: other}]}");
    until("the call that hangs", || stuck.count("NodePrepareResources") > 0);
    assert!(explain(&format!("{}/stuck", ns.name)).contains(&format!("DRA driver {}", stuck.name)));

    sound.create_claim(&ns);
    sound.hang_in("NodeUnprepareResources");
    ns.pod("done", &merged(yaml(WITH_CLAIM), yaml("{run: 'true', spec: {restartPolicy: Never}}")).to_string());
    until("the release that hangs", || sound.count("NodeUnprepareResources") > 0);
    // A terminal phase would let the scheduler give the device to another pod.
    stays("the pod's hold on its device", 2, || ns.get("pods", "done")["status"]["phase"] != "Succeeded");
    [&stuck, &sound].iter().for_each(|driver| driver.hang_in(""));
    ns.ended("done");
    ns.remove("stuck");
    assert_eq!(stuck.prepared(), [""; 0]);
}

#[test]
fn the_slices_of_a_driver_that_has_crashed_go_and_no_others() {
    let ns = Space::new();
    let mut crashed = Driver::start(&ns, "crashed", "v1");
    let sound = Driver::start(&ns, "sound", "v1");
    until("both registrations", || [&crashed, &sound].iter().all(|driver| agent::log().contains(&driver.name)));
    crashed.create_claim(&ns);
    ns.output("first", &merged(yaml(WITH_CLAIM), yaml("run: 'true'")).to_string());
    crashed.server = None;
    stays("its slice during a restart", 3, || crashed.has_slice());
    until("its slice to go", || !crashed.has_slice());
    assert!(sound.has_slice());
}

#[test]
fn no_crash_leaks_a_claim_or_takes_a_shared_one_away() {
    let ns = Space::alone();
    let driver = Driver::start(&ns, "gpu", "v1");
    driver.create_claim(&ns);
    driver.hang_in("NodePrepareResources");
    ns.pod("lost", WITH_CLAIM);
    until("the driver's work", || driver.prepared() == ["c"]);
    agent::stop(Signal::KILL);
    driver.hang_in("");
    ns.kubectl("delete pod lost --force");
    agent::start("", "");
    until("the release of a claim whose pod has gone", || driver.prepared().is_empty());

    ["a", "b", "c"].iter().for_each(|name| drop(ns.run(name, WITH_CLAIM)));
    for (name, damage) in [("a", "true"), ("b", "echo x >>")] {
        agent::stop(Signal::KILL);
        sh(&format!("{damage} {CHECKPOINT}"));
        agent::start("", "");
        ns.remove(name);
        assert_eq!(driver.prepared(), ["c"]);
    }
    ns.end_container("c");
    ns.wait("c", "a restart", |pod| main_status(pod)["restartCount"] == 1 && holds(pod, "Ready"));
    assert_eq!(ns.exec("c", "echo $DEVICE_d0$DEVICE_d1"), "gpu");
    ns.remove("c");
    assert_eq!(driver.prepared(), [""; 0]);
}

#[test]
fn claims_pass_between_the_agents_and_their_health_is_in_the_status() {
    let ns = Space::alone();
    let driver = Driver::start(&ns, "gpu", "v1");
    driver.create_claim(&ns);
    crate::takeover::switch_to_kubelet("");
    driver.republish_slice_after_wipe(&ns);
    ns.run("theirs", WITH_CLAIM);
    agent::restart("featureGates: {ResourceHealthStatus: true}", "");
    for (number, health) in [(1, "Healthy"), (2, "Unhealthy")] {
        driver.health.send_replace(number);
        ns.wait("theirs", health, |pod| {
            let status = &main_status(pod)["allocatedResourcesStatus"][0];
            status["name"] == "claim:c" && status["resources"][0]["health"] == health
        });
    }
    assert_eq!(driver.count("NodePrepareResources"), 1, "the kubelet's record is enough");
    ns.run("ours", WITH_CLAIM);
    ns.remove("theirs");
    assert_eq!(driver.prepared(), ["c"]);
    crate::takeover::switch_to_kubelet("");
    ns.ready("ours");
    until("the kubelet's view of the claim", || {
        let listed = grpc::call_as(
            "localhost",
            "/var/lib/kubelet/pod-resources/kubelet.sock",
            "v1.PodResourcesLister/List",
            &[],
        );
        listed.is_ok_and(|listed| contains(&listed, &field(2, &driver.name)))
    });
    ns.remove("ours");
    assert_eq!(driver.prepared(), [""; 0]);
}
