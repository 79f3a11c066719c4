//! A namespace for one test, with its share of a node.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use super::reservation::*;
use super::*;

/// Scripts for containers: one that waits and ends at SIGTERM, and one that first serves its hostname on port 8080.
pub const IDLE: &str = "exec tini -sg -- sleep 9999";
pub const WEB: &str = "hostname >/tmp/index.html; httpd -p 8080 -h /tmp; exec tini -sg -- sleep 9999";

pub struct Space {
    pub name: String,
    pub node: &'static str,
    is_alone: bool,
    _reservation: Reservation,
}

impl Space {
    /// The test runs beside others, on `node-a`.
    pub fn new() -> Self {
        Self::on(NODE, SHARE_OF_HOST)
    }

    /// The test has `node-a` to itself, so that it may restart the agent. That is undone afterwards.
    pub fn alone() -> Self {
        let space = Self::on(NODE, WHOLE_HOST);
        // An agent that starts would admit and count the pods that earlier tests have only just deleted.
        api::await_empty(NODE);
        space
    }

    pub fn in_guest() -> Self {
        Self::on(guest::NAME, SHARE_OF_GUEST)
    }

    pub fn alone_in_guest() -> Self {
        Self::on(guest::NAME, WHOLE_GUEST)
    }

    /// For Services in the guest: every proxier routes all of them, so no test may run on `node-a` either.
    pub fn in_guest_of_idle_cluster() -> Self {
        Self::on(guest::NAME, WHOLE_CLUSTER)
    }

    fn on(node: &'static str, seats: Slots) -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let turn = Reservation::take(seats, agent::ensure_cluster);
        let is_alone = ![SHARE_OF_HOST, SHARE_OF_GUEST].contains(&seats);
        if node == guest::NAME {
            guest::ensure_booted();
        }
        let name = format!("t{}", COUNT.fetch_add(1, SeqCst));
        api::create("/api/v1/namespaces", &json!({"metadata": {"name": name}}));
        let space = Self { name, node, is_alone, _reservation: turn };
        until("the service account", || !space.get("serviceaccounts", "default").is_null());
        space
    }

    /// The path of an object, or without a name of its collection. `kind` is plural, as in `pods` or
    /// `apps/v1/deployments`.
    pub fn path(&self, kind: &str, name: &str) -> String {
        let (group, plural) = kind.rsplit_once('/').map_or(("api/v1".into(), kind), |(g, p)| (format!("apis/{g}"), p));
        format!("/{group}/namespaces/{}/{plural}/{name}", self.name).trim_end_matches('/').into()
    }

    pub fn get(&self, kind: &str, name: &str) -> Value {
        api::get(&self.path(kind, name))
    }

    #[track_caller]
    pub fn create(&self, kind: &str, name: &str, object: &str) -> Value {
        api::create(&self.path(kind, ""), &merged(json!({"metadata": {"name": name}}), yaml(object)))
    }

    #[track_caller]
    pub fn patch(&self, kind: &str, name: &str, change: &str) -> Value {
        api::patch(&self.path(kind, name), &yaml(change))
    }

    /// A whole Pod from a short form: the fields of its one container, with `spec` and `metadata` for the pod's own.
    /// In any container, `run` is a shell script, and name, image and command have defaults.
    pub fn manifest(&self, name: &str, short: &str) -> Value {
        let mut main = yaml(short);
        let [metadata, spec] =
            ["metadata", "spec"].map(|key| main.as_object_mut().unwrap().remove(key).unwrap_or(json!({})));
        let selector = json!({"kubernetes.io/hostname": self.node});
        let mut spec = merged(json!({"containers": [main], "nodeSelector": selector}), spec);
        for list in ["initContainers", "containers"] {
            for one in spec.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten() {
                *one = container(one.take());
            }
        }
        let metadata = merged(json!({"name": name, "namespace": self.name}), metadata);
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    }

    /// Creates a pod from the short form of [`Self::manifest`].
    #[track_caller]
    pub fn pod(&self, name: &str, short: &str) -> Value {
        api::create(&self.path("pods", ""), &self.manifest(name, short))
    }

    /// Creates a pod, and returns it once it is Ready.
    #[track_caller]
    pub fn run(&self, name: &str, short: &str) -> Value {
        self.pod(name, short);
        self.ready(name)
    }

    /// The Service `s`, from port 80 to port 8080 of the pods with the label `app: web`. Returns its address.
    pub fn expose(&self) -> String {
        let service =
            self.create("services", "s", "spec: {selector: {app: web}, ports: [{port: 80, targetPort: 8080}]}");
        text(&service["spec"]["clusterIP"]).into()
    }

    /// Runs a pod once, and returns it when it has ended.
    #[track_caller]
    pub fn finish(&self, name: &str, short: &str) -> Value {
        let once = json!({"spec": {"restartPolicy": "Never"}});
        api::create(&self.path("pods", ""), &merged(once, self.manifest(name, short)));
        self.ended(name)
    }

    /// What a pod prints, trimmed. It has to succeed.
    #[track_caller]
    pub fn output(&self, name: &str, short: &str) -> String {
        let phase = self.finish(name, short)["status"]["phase"].take();
        let output = self.logs(name, "");
        assert_eq!(phase, "Succeeded", "{output}");
        output.trim().into()
    }

    #[track_caller]
    pub fn wait(&self, name: &str, what: &str, check: impl Fn(&Value) -> bool) -> Value {
        wait_for(&format!("pod {name}: {what}"), || Some(self.get("pods", name)).filter(&check))
    }

    #[track_caller]
    pub fn ready(&self, name: &str) -> Value {
        self.wait(name, "Ready", |pod| holds(pod, "Ready"))
    }

    #[track_caller]
    pub fn ended(&self, name: &str) -> Value {
        self.wait(name, "its end", |pod| ["Succeeded", "Failed"].contains(&text(&pod["status"]["phase"])))
    }

    /// Returns the message with which its first container waits for this reason.
    #[track_caller]
    pub fn waiting(&self, name: &str, reason: &str) -> String {
        let pod = self.wait(name, reason, |pod| main_status(pod)["state"]["waiting"]["reason"] == reason);
        text(&main_status(&pod)["state"]["waiting"]["message"]).into()
    }

    #[track_caller]
    pub fn gone(&self, name: &str) {
        until(&format!("pod {name} to go"), || api::call("GET", &self.path("pods", name), &Value::Null).0 == 404);
    }

    /// Deletes a pod, and waits until it is gone.
    #[track_caller]
    pub fn remove(&self, name: &str) {
        api::delete(&self.path("pods", name));
        self.gone(name);
    }

    /// Waits for an event whose message has this text.
    #[track_caller]
    pub fn event(&self, reason: &str, part: &str) -> Value {
        wait_for(&format!("the event {reason}: {part}"), || find_event(&self.name, reason, part))
    }

    /// The log, or the complaint. `query` is as in `tailLines=1&previous=true`.
    pub fn logs(&self, name: &str, query: &str) -> String {
        api::call("GET", &format!("{}/log?{query}", self.path("pods", name)), &Value::Null).1
    }

    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        sh(&format!("kubectl -n {} {arguments}", self.name))
    }

    #[track_caller]
    pub fn exec(&self, name: &str, script: &str) -> String {
        self.kubectl(&format!("exec {name} -- sh -c {}", quoted(script)))
    }

    /// Ends the first process of a pod's container. The command may die with the container, so its status tells nothing.
    pub fn end_container(&self, name: &str) {
        attempt(&format!("kubectl -n {} exec {name} -- sh -c 'kill 1'", self.name), b"");
    }
}

/// A whole container from the short form of [`Space::manifest`].
pub fn container(mut short: Value) -> Value {
    let script = short.as_object_mut().unwrap().remove("run").unwrap_or(IDLE.into());
    merged(json!({"name": "main", "image": IMAGE, "command": ["sh", "-c", script]}), short)
}

/// Events about Nodes are in the namespace `default`.
pub fn find_event(namespace: &str, reason: &str, part: &str) -> Option<Value> {
    let events = api::get(&format!("/api/v1/namespaces/{namespace}/events?fieldSelector=reason={reason}"));
    items(&events["items"]).iter().find(|event| text(&event["message"]).contains(part)).cloned()
}

impl Drop for Space {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let report = attempt(&format!("kubectl -n {0} get pods -o wide; kubectl -n {0} events", self.name), b"");
            eprintln!("in the namespace {}:\n{}", self.name, String::from_utf8_lossy(&report.stdout));
            if self.node == guest::NAME {
                guest::save_journal();
            }
        }
        // A failed test may leave a pod that awaits the test's driver, and later tests would wait for that pod in vain.
        let grace = u8::from(!std::thread::panicking());
        api::call("DELETE", &self.path("pods", ""), &json!({"gracePeriodSeconds": grace}));
        api::call("DELETE", &self.path("services", ""), &Value::Null);
        api::call("DELETE", &format!("/api/v1/namespaces/{}", self.name), &Value::Null);
        if self.is_alone {
            let restore = if self.node == NODE { agent::restore } else { guest::restore };
            // On a thread, because a second panic in this one would abort all tests.
            let is_restored = std::thread::spawn(restore).join().is_ok();
            assert!(is_restored || std::thread::panicking(), "the test left its node broken");
        }
    }
}
