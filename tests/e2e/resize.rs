//! Resizing pods in place, and resources for a pod as a whole.

use crate::harness::*;

const MEMORY_LIMIT: &str = "cd /sys/fs/cgroup; cat memory.max 2>/dev/null || cat memory/memory.limit_in_bytes";

fn resize(ns: &Space, name: &str, resources: &str) {
    ns.patch(
        "pods",
        &format!("{name}/resize"),
        &format!("spec: {{containers: [{{name: main, resources: {{{resources}}}}}]}}"),
    );
}

#[track_caller]
fn resized(ns: &Space, name: &str, limit: &str) -> Value {
    ns.wait(name, "its new size", |pod| {
        main_status(pod)["resources"]["limits"]["memory"] == limit
            && holds(pod, "Ready")
            && !holds(pod, "PodResizeInProgress")
    })
}

fn sized(cpu: &str, memory: &str) -> String {
    format!("requests: {{cpu: 10m, memory: 16Mi}}, limits: {{cpu: {cpu}, memory: {memory}}}")
}

#[test]
fn a_container_and_its_pod_grow_and_shrink_without_a_restart() {
    let ns = Space::new();
    let uid = ns.run("p", &format!("resources: {{{}}}", sized("200m", "64Mi")))["metadata"]["uid"].take();
    let of_pod = format!(
        "cat $(find /sys/fs/cgroup -path '*{}/memory.max' -o -path '*{0}/memory.limit_in_bytes' 2>/dev/null)",
        text(&uid)
    );
    for (cpu, mebibytes) in [("900m", 128), ("100m", 32)] {
        resize(&ns, "p", &sized(cpu, &format!("{mebibytes}Mi")));
        assert_eq!(main_status(&resized(&ns, "p", &format!("{mebibytes}Mi")))["restartCount"], 0);
        assert_eq!([ns.exec("p", MEMORY_LIMIT), sh(&of_pod)], [(); 2].map(|()| (mebibytes << 20).to_string()));
    }
    ns.event("ResizeCompleted", "");
}

#[test]
fn a_limit_is_not_lowered_below_what_is_in_use() {
    let ns = Space::new();
    ns.run("p", &format!("resources: {{{}}}", sized("1", "96Mi")));
    ns.exec("p", "head -c 40m /dev/zero >/dev/shm/f");
    resize(&ns, "p", &sized("1", "32Mi"));
    let pod = ns.wait("p", "the error", |pod| condition(pod, "PodResizeInProgress")["reason"] == "Error");
    assert_eq!(main_status(&pod)["resources"]["limits"]["memory"], "96Mi");
    ns.exec("p", "rm /dev/shm/f");
    assert_eq!(main_status(&resized(&ns, "p", "32Mi"))["restartCount"], 0);
}

#[test]
fn the_resize_policy_can_ask_for_a_restart() {
    let ns = Space::new();
    let policy = "resizePolicy: [{resourceName: memory, restartPolicy: RestartContainer}]";
    ns.run("p", &format!("{{{policy}, resources: {{{}}}}}", sized("200m", "64Mi")));
    resize(&ns, "p", &sized("300m", "64Mi"));
    let pod = ns.wait("p", "more CPU", |pod| main_status(pod)["resources"]["limits"]["cpu"] == "300m");
    assert_eq!(main_status(&pod)["restartCount"], 0);
    resize(&ns, "p", &sized("900m", "128Mi"));
    assert_eq!(main_status(&resized(&ns, "p", "128Mi"))["restartCount"], 1);
    assert_eq!(ns.exec("p", MEMORY_LIMIT), (128 << 20).to_string());
}

#[test]
fn a_resize_that_does_not_fit_waits_also_across_a_restart() {
    let ns = Space::alone();
    let cpus: i64 = text(&api::node()["status"]["allocatable"]["cpu"]).parse().unwrap();
    let most = format!("requests: {{cpu: {}m}}", cpus * 600);
    ns.run("other", &format!("resources: {{{most}}}"));
    ns.run("p", "resources: {requests: {cpu: 10m}}");
    let pending = |reason: &str| ns.wait("p", reason, |pod| condition(pod, "PodResizePending")["reason"] == reason);
    resize(&ns, "p", "requests: {cpu: '900'}");
    pending("Infeasible");
    resize(&ns, "p", &most);
    let before = pending("Deferred");
    assert_eq!(main_status(&before)["allocatedResources"]["cpu"], "10m");
    agent::restart("", "");
    stays("the status", 2, || ns.get("pods", "p")["status"] == before["status"]);
    ns.remove("other");
    ns.wait("p", "its CPU", |pod| {
        main_status(pod)["resources"]["requests"]["cpu"] != "10m" && !holds(pod, "PodResizePending")
    });
}

#[test]
fn the_resize_that_has_waited_longest_goes_first() {
    let ns = Space::alone();
    let cpus: i64 = text(&api::node()["status"]["allocatable"]["cpu"]).parse().unwrap();
    let most = format!("requests: {{cpu: {}m}}", cpus * 600);
    ns.run("other", &format!("resources: {{{most}}}"));
    // The order of their UIDs, which the manager keeps them in, is the reverse of that of their resizes.
    let mut names = ["a", "b"]
        .map(|name| (text(&ns.run(name, "resources: {requests: {cpu: 10m}}")["metadata"]["uid"]).to_owned(), name));
    names.sort();
    let [(_, second), (_, first)] = names;
    for name in [first, second] {
        resize(&ns, name, &most);
        ns.wait(name, "Deferred", |pod| holds(pod, "PodResizePending"));
    }
    ns.remove("other");
    ns.wait(first, "its CPU", |pod| !holds(pod, "PodResizePending"));
    assert!(holds(&ns.get("pods", second), "PodResizePending"));
}

#[test]
fn a_pods_own_limit_holds_for_its_containers() {
    let pod = format!("{{run: '{MEMORY_LIMIT}', spec: {{resources: {{limits: {{memory: 48Mi}}}}}}}}");
    assert_eq!(Space::new().output("p", &pod), (48 << 20).to_string());
}

#[test]
fn a_resize_goes_through_systemd_on_cgroup_v2() {
    let ns = Space::in_guest();
    let uid =
        text(&ns.run("p", &format!("resources: {{{}}}", sized("200m", "64Mi")))["metadata"]["uid"]).replace('-', "_");
    resize(&ns, "p", &sized("400m", "128Mi"));
    resized(&ns, "p", "128Mi");
    assert_eq!(ns.exec("p", "cat /sys/fs/cgroup/cpu.max"), "40000 100000");
    assert_eq!(
        guest::run(&format!("systemctl show -P MemoryMax kubepods-burstable-pod{uid}.slice")),
        (128 << 20).to_string()
    );
}
