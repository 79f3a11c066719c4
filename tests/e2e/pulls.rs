//! When images are pulled, and for how many pods at once, behind a registry that holds answers back.

use std::collections::BTreeSet;
use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::harness::*;

#[derive(Default)]
struct Traffic {
    /// The names of the images whose blobs are not served for now.
    held: BTreeSet<String>,
    /// The image of each request for a blob that is being held.
    waiting: Vec<String>,
    /// The image of each pull, which begins by resolving the tag.
    pulls: Vec<String>,
}

/// A relay in front of the open registry.
struct Registry {
    port: u16,
    prefix: String,
    traffic: Arc<Mutex<Traffic>>,
}

impl Registry {
    fn start(ns: &Space) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let registry =
            Self { port: listener.local_addr().unwrap().port(), prefix: ns.name.clone(), traffic: Arc::default() };
        let traffic = registry.traffic.clone();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let traffic = traffic.clone();
                std::thread::spawn(move || relay(client, &traffic));
            }
        });
        registry
    }

    fn reference(&self, name: &str) -> String {
        format!("localhost:{}/{}/{name}:1", self.port, self.prefix)
    }

    /// The image has `$VERSION` in its environment.
    fn push(&self, name: &str, version: u32) -> String {
        let settings = json!({"Env": ["PATH=/bin", format!("VERSION={version}"), format!("ID={}{name}", self.prefix)]});
        sh(&format!("scripts/image localhost:5000/{}/{name}:1 '{settings}'", self.prefix));
        self.reference(name)
    }

    fn push_held(&self, name: &str) -> String {
        self.traffic.lock().unwrap().held.insert(name.into());
        self.push(name, 1)
    }

    fn release(&self, name: &str) {
        self.traffic.lock().unwrap().held.remove(name);
    }

    fn is_fetching(&self, name: &str) -> bool {
        self.traffic.lock().unwrap().waiting.iter().any(|other| other == name)
    }

    fn pulls_of(&self, name: &str) -> usize {
        self.traffic.lock().unwrap().pulls.iter().filter(|other| *other == name).count()
    }
}

fn relay(mut client: TcpStream, traffic: &Mutex<Traffic>) -> std::io::Result<()> {
    let mut server = TcpStream::connect("127.0.0.1:5000")?;
    let mut from_server = server.try_clone()?;
    let mut to_client = client.try_clone()?;
    std::thread::spawn(move || std::io::copy(&mut from_server, &mut to_client).and(to_client.shutdown(Shutdown::Both)));
    let mut buffer = [0; 8192];
    while let length @ 1.. = client.read(&mut buffer)? {
        let request = String::from_utf8_lossy(&buffer[..length]);
        match request.split(['/', ' ']).collect::<Vec<_>>()[..] {
            ["HEAD", "", "v2", _, name, "manifests", ..] => traffic.lock().unwrap().pulls.push(name.into()),
            ["GET", "", "v2", _, name, "blobs", ..] => hold(&client, name, traffic)?,
            _ => {}
        }
        server.write_all(&buffer[..length])?;
    }
    server.shutdown(Shutdown::Both)
}

/// Returns when the image is released, or the client has hung up.
fn hold(client: &TcpStream, name: &str, traffic: &Mutex<Traffic>) -> std::io::Result<()> {
    traffic.lock().unwrap().waiting.push(name.into());
    client.set_read_timeout(Some(Duration::from_millis(50)))?;
    let is_connected = || client.peek(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
    while is_connected() && traffic.lock().unwrap().held.contains(name) {}
    let waiting = &mut traffic.lock().unwrap().waiting;
    waiting.swap_remove(waiting.iter().position(|other| other == name).unwrap());
    client.set_read_timeout(None)
}

/// The pod's container waits for an init container, which ends when [`let_go`] is called.
fn behind_init(image: &str, policy: &str) -> String {
    let init = json!({"name": "init", "run": "until [ -e /tmp/go ]; do sleep .2; done"});
    json!({"image": image, "imagePullPolicy": policy, "spec": {"initContainers": [init]}}).to_string()
}

fn await_init(ns: &Space, pod: &str) {
    ns.wait(pod, "its init container", |pod| pod["status"]["initContainerStatuses"][0]["state"]["running"].is_object());
}

fn let_go(ns: &Space, pod: &str) {
    await_init(ns, pod);
    attempt(&format!("kubectl -n {} exec {pod} -c init -- touch /tmp/go", ns.name), b"");
}

#[test]
fn an_image_is_pulled_beside_the_init_containers_and_an_early_failure_costs_nothing() {
    let ns = Space::new();
    let registry = Registry::start(&ns);
    let early = registry.push_held("early");
    ns.pod("early", &behind_init(&early, "IfNotPresent"));
    ns.pod("late", &behind_init(&registry.reference("late"), "IfNotPresent"));
    until("both pulls", || registry.is_fetching("early") && registry.pulls_of("late") > 0);
    assert!(explain(&format!("{}/early", ns.name)).contains(&format!("the pull of {early}")));
    registry.release("early");
    await_init(&ns, "late");
    registry.push("late", 1);
    for pod in ["early", "late"] {
        assert_eq!(main_status(&ns.get("pods", pod))["state"]["waiting"]["reason"], "PodInitializing");
        let_go(&ns, pod);
        ns.ready(pod);
        ns.event("Pulled", &format!("Successfully pulled image {:?}", registry.reference(pod)));
    }
    assert_eq!(registry.pulls_of("early"), 1);
    assert_eq!([find_event(&ns.name, "Failed", ""), find_event(&ns.name, "BackOff", "")], [None, None]);
}

#[test]
fn pods_share_a_pull_which_holds_up_no_other_and_stops_with_its_last_pod() {
    let ns = Space::new();
    let registry = Registry::start(&ns);
    let large = registry.push_held("large");
    for pod in ["first", "second", "third"] {
        ns.pod(pod, &format!("image: '{large}'"));
        until("its wait", || explain(&format!("{}/{pod}", ns.name)).contains(&format!("the pull of {large}")));
    }
    ns.run("small", &format!("image: '{}'", registry.push("small", 1)));
    ns.remove("first");
    registry.release("large");
    ["second", "third"].iter().for_each(|pod| drop(ns.ready(pod)));
    assert_eq!(registry.pulls_of("large"), 1);

    ns.pod("deleted", &behind_init(&registry.push_held("unwanted"), "IfNotPresent"));
    until("its pull", || registry.is_fetching("unwanted"));
    ns.kubectl("delete pod deleted --grace-period=1");
    until("the end of its pull", || !registry.is_fetching("unwanted"));
}

#[test]
fn the_policy_always_gets_no_version_from_before_its_containers_turn() {
    let ns = Space::new();
    let registry = Registry::start(&ns);
    let image = registry.push_held("moving");
    ns.pod("old", &format!("image: '{image}'"));
    until("the pull of the first version", || registry.is_fetching("moving"));
    registry.push("moving", 2);
    ns.pod("joined", &format!("{{image: '{image}', imagePullPolicy: Always}}"));
    until("its wait", || explain(&format!("{}/joined", ns.name)).contains("the pull of"));
    registry.release("moving");
    ns.ready("joined");
    assert_eq!(ns.exec("joined", "echo $VERSION"), "2");

    let before = registry.pulls_of("moving");
    ns.pod("slow", &behind_init(&image, "Always"));
    let is_pulling = || explain(&format!("{}/slow", ns.name)).contains("for the pull of");
    until("its early pull", || registry.pulls_of("moving") > before && !is_pulling());
    registry.push("moving", 3);
    stays("the early pull's result, until it is too old", 6, || registry.pulls_of("moving") == before + 1);
    let_go(&ns, "slow");
    ns.ready("slow");
    assert_eq!(ns.exec("slow", "echo $VERSION"), "3");
}

#[test]
fn serial_pulls_wait_for_each_other_and_explain_says_so() {
    let ns = Space::alone();
    agent::restart("serializeImagePulls: true", "");
    let registry = Registry::start(&ns);
    ns.pod("large", &format!("image: '{}'", registry.push_held("large")));
    until("its pull", || registry.is_fetching("large"));
    ns.pod("small", &format!("image: '{}'", registry.push("small", 1)));
    until("its wait", || explain(&format!("{}/small", ns.name)).contains("other pulls, before that of"));
    stays("its place in the queue", 2, || registry.pulls_of("small") == 0);
    registry.release("large");
    ns.ready("small");
}
