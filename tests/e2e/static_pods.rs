//! Pods from files and from a URL, and their mirror pods.

use std::fs;

use crate::harness::*;

const MIRROR: &str = "s-node-a";

/// A manifest file that is removed afterwards, with all whose names start with its name.
struct Manifest<'a> {
    ns: &'a Space,
    path: String,
    _removal: Afterwards,
}

impl<'a> Manifest<'a> {
    fn new(ns: &'a Space) -> Self {
        let path = format!("{MANIFESTS}/{}.yaml", ns.name);
        Self { ns, _removal: Afterwards(format!("rm -f {path}*")), path }
    }

    fn write(&self, short: &str) {
        fs::write(&self.path, self.ns.manifest("s", short).to_string()).unwrap();
    }
}

fn container_id(pod: &Value) -> Value {
    main_status(pod)["containerID"].clone()
}

#[test]
fn a_static_pod_follows_its_file_and_keeps_a_mirror_pod() {
    let ns = Space::new();
    let file = Manifest::new(&ns);
    file.write(&format!("run: echo one; {IDLE}"));
    let first = ns.ready(MIRROR);
    assert_eq!(first["metadata"]["annotations"]["kubernetes.io/config.source"], "file");
    assert_eq!(first["metadata"]["ownerReferences"][0]["uid"], api::node()["metadata"]["uid"]);

    api::delete(&ns.path("pods", MIRROR));
    let again = ns
        .wait(MIRROR, "a new mirror", |pod| pod["metadata"]["uid"] != first["metadata"]["uid"] && holds(pod, "Ready"));
    assert_eq!(container_id(&again), container_id(&first));

    file.write(&format!("run: echo two; {IDLE}"));
    until("the edited pod", || ns.logs(MIRROR, "") == "two\n");
    drop(file);
    ns.gone(MIRROR);
}

#[test]
fn a_file_that_is_put_back_while_its_pod_stops_runs_again() {
    let ns = Space::new();
    let file = Manifest::new(&ns);
    let slow = "{run: exec sleep 999, spec: {terminationGracePeriodSeconds: 4}}";
    file.write(slow);
    let first = container_id(&ns.ready(MIRROR));
    fs::remove_file(&file.path).unwrap();
    ns.event("Killing", "");
    file.write(slow);
    ns.wait(MIRROR, "a new container", |pod| holds(pod, "Ready") && container_id(pod) != first);
}

#[test]
fn a_bad_file_or_a_copy_is_told_once_and_disturbs_nothing() {
    let ns = Space::new();
    let file = Manifest::new(&ns);
    file.write("");
    let first = container_id(&ns.ready(MIRROR));
    let good = fs::read_to_string(&file.path).unwrap();
    let count =
        |part: &str| agent::log().lines().filter(|line| line.contains(&file.path) && line.contains(part)).count();

    fs::write(format!("{}.bak", file.path), good.replace("9999", "1234")).unwrap();
    until("the warning about the copy", || count(".bak both describe") == 1);
    for (bad, problem) in [("", "it is empty"), (&good[..good.len() / 2], "line 1"), ("kind: Job", "needs apiVersion")]
    {
        fs::write(&file.path, bad).unwrap();
        until("the warning", || count(problem) > 0);
    }
    let as_on_windows = format!("\u{feff}---\r\n# a comment\r\n{good}\r\n");
    fs::write(&file.path, as_on_windows.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()).unwrap();
    stays("the container", 3, || container_id(&ns.get("pods", MIRROR)) == first);
    assert_eq!([count("it is empty"), count("both describe")], [1, 1]);
    assert!(find_event(&ns.name, "Killing", "").is_none());
}

#[test]
fn static_pods_start_change_and_stop_without_an_api_server() {
    let ns = Space::alone();
    let file = Manifest::new(&ns);
    let serving = |word: &str| {
        format!("{{run: 'echo {word} >/tmp/index.html; httpd -p 18081 -h /tmp; {IDLE}', spec: {{hostNetwork: true}}}}")
    };
    let standalone = "{authentication: {webhook: {enabled: false}}, authorization: {mode: AlwaysAllow}}";
    let _cut = cut_off("drop");
    for (config, flags) in [("", agent::IN_CLUSTER), (standalone, "")] {
        agent::stop(agent::Signal::TERM);
        agent::launch(config, &format!("{KEELET} --config={} {flags}", agent::CONFIG));
        for word in ["one", "two"] {
            file.write(&serving(word));
            until(word, || fetch("127.0.0.1:18081") == word);
        }
        fs::remove_file(&file.path).unwrap();
        until("the pod's end", || fetch("127.0.0.1:18081").is_empty());
    }
}

#[test]
fn pods_come_from_a_url_and_stay_while_it_fails() {
    let ns = Space::alone();
    let dir = tempfile::tempdir().unwrap();
    let page = dir.path().join("pods");
    let list = |pods: &[Value]| json!({"apiVersion": "v1", "kind": "PodList", "items": pods}).to_string();
    fs::write(&page, list(&[ns.manifest("s", "")])).unwrap();
    let server =
        sh(&format!("busybox httpd -f -p 127.0.0.1:18082 -h {} >/dev/null 2>&1 & echo $!", dir.path().display()));
    let _server = Afterwards(format!("kill {server}"));
    agent::restart("{staticPodURL: 'http://127.0.0.1:18082/pods', httpCheckFrequency: 200ms}", "");
    assert_eq!(ns.ready(MIRROR)["metadata"]["annotations"]["kubernetes.io/config.source"], "http");
    fs::remove_file(&page).unwrap();
    stays("the pod", 2, || holds(&ns.get("pods", MIRROR), "Ready"));
    fs::write(&page, list(&[])).unwrap();
    ns.gone(MIRROR);
}
