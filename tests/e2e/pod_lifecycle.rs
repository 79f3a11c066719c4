//! A pod from its start to its end.

use crate::harness::*;

const SHARED: &str = "volumeMounts: [{name: v, mountPath: /v}]";

/// A directory of the node, and the volume `v` that shows it.
fn host_dir() -> (tempfile::TempDir, String) {
    let dir = tempfile::tempdir().unwrap();
    let volumes = format!("volumes: [{{name: v, hostPath: {{path: {}}}}}]", dir.path().display());
    (dir, volumes)
}

#[test]
fn a_running_pod_has_a_whole_status_and_its_events() {
    let ns = Space::new();
    let pod = ns.run("p", "");
    let status = &pod["status"];
    let main = main_status(&pod);
    assert_eq!(
        (text(&status["phase"]), text(&status["hostIP"]), text(&status["qosClass"])),
        ("Running", NODE_IP, "BestEffort")
    );
    assert!(text(&status["podIP"]).starts_with("10.244.") && status["podIPs"][0]["ip"] == status["podIP"]);
    for kind in ["PodScheduled", "PodReadyToStartContainers", "Initialized", "ContainersReady"] {
        assert!(holds(&pod, kind), "{kind}");
    }
    assert!(text(&main["containerID"]).starts_with("containerd://") && text(&main["imageID"]).contains("sha256:"));
    assert_eq!(json!([main["image"], main["started"], main["restartCount"]]), json!([IMAGE, true, 0]));
    for reason in ["Pulled", "Created", "Started"] {
        assert_eq!(ns.event(reason, "")["involvedObject"]["fieldPath"], "spec.containers{main}");
    }
}

#[test]
fn an_end_has_its_phase_code_and_message() {
    let ns = Space::new();
    let cases = [
        ("run: printf bye >/dev/termination-log", json!(["Succeeded", 0, "Completed", "bye"])),
        ("run: echo noise; exit 7", json!(["Failed", 7, "Error", null])),
        (
            "{run: echo last; exit 1, terminationMessagePolicy: FallbackToLogsOnError}",
            json!(["Failed", 1, "Error", "last\n"]),
        ),
    ];
    for (index, (short, wanted)) in cases.into_iter().enumerate() {
        let pod = ns.finish(&format!("p{index}"), short);
        let end = &main_status(&pod)["state"]["terminated"];
        assert_eq!(json!([pod["status"]["phase"], end["exitCode"], end["reason"], end["message"]]), wanted);
    }
    let pod = ns.finish("absent", "command: [/no/such/program]");
    assert_eq!(main_status(&pod)["state"]["terminated"]["reason"], "StartError");
}

#[test]
fn a_restart_keeps_the_volume_and_the_previous_log() {
    let ns = Space::new();
    let script = format!("test -e /v/ran || {{ touch /v/ran; echo first; exit 3; }}; echo second; {IDLE}");
    ns.pod("p", &format!("{{run: '{script}', {SHARED}, spec: {{volumes: [{{name: v}}]}}}}"));
    let pod = ns.wait("p", "a restart", |pod| main_status(pod)["restartCount"] == 1 && holds(pod, "Ready"));
    assert_eq!(main_status(&pod)["lastState"]["terminated"]["exitCode"], 3);
    assert_eq!(ns.logs("p", "previous=true"), "first\n");
    until("the new log", || ns.logs("p", "") == "second\n");
}

#[test]
fn a_crash_loop_backs_off() {
    let ns = Space::new();
    ns.pod("p", "run: echo boom; exit 1");
    assert!(ns.waiting("p", "CrashLoopBackOff").contains("restarting failed container=main"));
    ns.event("BackOff", "Back-off restarting failed container main");
    assert_eq!(ns.logs("p", ""), "boom\n");
}

#[test]
fn init_containers_run_in_order_and_a_failed_one_fails_the_pod() {
    let ns = Space::new();
    let init = |name: &str| format!("{{name: {name}, run: 'sleep 0.5; echo {name} >>/v/order', {SHARED}}}");
    let spec = format!("{{volumes: [{{name: v}}], initContainers: [{}, {}]}}", init("a"), init("b"));
    assert_eq!(ns.output("p", &format!("{{run: cat /v/order, {SHARED}, spec: {spec}}}")), "a\nb");

    let pod = ns.finish("bad", "spec: {initContainers: [{name: init, run: exit 1}]}");
    assert!(pod["status"]["phase"] == "Failed" && !holds(&pod, "Initialized"));
    assert_eq!(main_status(&pod)["state"]["waiting"]["reason"], "PodInitializing");
}

#[test]
fn an_init_container_that_the_runtime_has_lost_does_not_run_again() {
    let ns = Space::new();
    let spec =
        format!("{{volumes: [{{name: v}}], initContainers: [{{name: init, run: echo ran >>/v/runs, {SHARED}}}]}}");
    let pod = ns.run("p", &format!("{{{SHARED}, spec: {spec}}}"));
    cri::remove_container(&pod["status"]["initContainerStatuses"][0]);
    ns.end_container("p");
    let pod = ns.wait("p", "a restart", |pod| main_status(pod)["restartCount"] == 1 && holds(pod, "Ready"));
    assert_eq!(pod["status"]["initContainerStatuses"][0]["state"]["terminated"]["exitCode"], 0);
    assert_eq!(ns.exec("p", "cat /v/runs"), "ran");
}

#[test]
fn a_sidecar_starts_first_and_ends_with_the_job() {
    let ns = Space::new();
    let probe = "startupProbe: {tcpSocket: {port: 8080}, periodSeconds: 1, failureThreshold: 99}";
    let sidecar = format!("{{name: side, run: 'sleep 2; {WEB}', restartPolicy: Always, {probe}}}");
    assert_eq!(
        ns.output("p", &format!("{{run: 'wget -qO- 127.0.0.1:8080', spec: {{initContainers: [{sidecar}]}}}}")),
        "p"
    );
    assert!(ns.get("pods", "p")["status"]["initContainerStatuses"][0]["state"]["terminated"].is_object());
}

#[test]
fn hooks_run_around_the_signal_and_sidecars_stop_last() {
    let ns = Space::new();
    let (dir, volumes) = host_dir();
    let noting = |name: &str, delay| {
        let script =
            format!("trap \"sleep {delay}; echo {name} >>/v/log; exit\" TERM; touch /v/{name}; sleep 999 & wait");
        format!("name: {name}, run: '{script}', {SHARED}")
    };
    let hook = |name: &str| format!("{name}: {{exec: {{command: [sh, -c, 'echo {name} >>/v/log']}}}}");
    let sidecars =
        [noting("one", 0), noting("two", 1)].map(|one| format!("{{{one}, restartPolicy: Always}}")).join(", ");
    let main = noting("main", 1);
    let hooks = [hook("postStart"), hook("preStop")].join(", ");
    ns.run("p", &format!("{{{main}, lifecycle: {{{hooks}}}, spec: {{{volumes}, initContainers: [{sidecars}]}}}}"));
    until("the traps", || ["main", "one", "two"].iter().all(|name| dir.path().join(name).exists()));
    ns.remove("p");
    assert_eq!(std::fs::read_to_string(dir.path().join("log")).unwrap(), "postStart\npreStop\nmain\ntwo\none\n");
}

#[test]
fn http_and_sleep_hooks_run() {
    let ns = Space::new();
    let server = ns.run("server", "run: exec tini -g -- httpd -fvv -p 8080");
    let host = text(&server["status"]["podIP"]);
    until("the server", || !fetch(&format!("{host}:8080")).is_empty());
    let hooks = format!(
        "{{postStart: {{httpGet: {{host: {host}, port: 8080, path: /born}}}}, preStop: {{sleep: {{seconds: 900}}}}}}"
    );
    ns.run("p", &format!("{{lifecycle: {hooks}, spec: {{terminationGracePeriodSeconds: 999}}}}"));
    until("the hook's request", || ns.logs("server", "").contains("url:/born"));
    api::delete(&ns.path("pods", "p"));
    stays("the pod", 3, || main_status(&ns.get("pods", "p"))["state"]["running"].is_object());
    // A second deletion shortens the grace period, and so the hook.
    api::delete(&format!("{}?gracePeriodSeconds=1", ns.path("pods", "p")));
    ns.gone("p");
}

#[test]
fn a_failed_post_start_hook_stops_the_container() {
    let ns = Space::new();
    let pod = ns.finish(
        "p",
        "{lifecycle: {postStart: {exec: {command: ['false']}}}, spec: {terminationGracePeriodSeconds: 1}}",
    );
    assert_eq!(pod["status"]["phase"], "Failed");
    ns.event("FailedPostStartHook", "");
}

#[test]
fn a_container_that_ignores_the_signal_is_killed_after_its_grace_period() {
    let ns = Space::new();
    ns.run(
        "p",
        "{run: exec sleep 999, metadata: {finalizers: [test.example/keep]}, spec: {terminationGracePeriodSeconds: 5}}",
    );
    api::delete(&ns.path("pods", "p"));
    let pod = ns.ended("p");
    let end = &main_status(&pod)["state"]["terminated"];
    assert_eq!(end["exitCode"], 137);
    let killing = ns.event("Killing", "")["firstTimestamp"].take();
    let [killing, end] = [&killing, &end["finishedAt"]].map(|time| text(time).parse::<jiff::Timestamp>().unwrap());
    assert!(end.duration_since(killing).as_secs() >= 4, "killed early");
    ns.patch("pods", "p", "metadata: {finalizers: null}");
    ns.gone("p");
}

#[test]
fn a_pod_ends_at_its_deadline() {
    let ns = Space::new();
    ns.pod("p", "spec: {activeDeadlineSeconds: 2, terminationGracePeriodSeconds: 1}");
    let status = ns.ended("p")["status"].take();
    assert_eq!((text(&status["phase"]), text(&status["reason"])), ("Failed", "DeadlineExceeded"));
}

#[test]
fn an_ephemeral_container_sees_its_target() {
    let ns = Space::new();
    ns.run("p", "");
    let debugger = container(yaml("{name: debug, run: cat /proc/1/comm, targetContainerName: main}"));
    api::patch(&ns.path("pods", "p/ephemeralcontainers"), &json!({"spec": {"ephemeralContainers": [debugger]}}));
    ns.wait("p", "the debugger", |pod| {
        pod["status"]["ephemeralContainerStatuses"][0]["state"]["terminated"].is_object()
    });
    assert_eq!(ns.logs("p", "container=debug"), "tini\n");
}

#[test]
fn a_deployment_rolls() {
    let ns = Space::new();
    let template = json!({"metadata": {"labels": {"app": "d"}}, "spec": ns.manifest("d", "")["spec"]});
    let spec = json!({"replicas": 3, "selector": {"matchLabels": {"app": "d"}}, "template": template});
    ns.create("apps/v1/deployments", "d", &json!({"spec": spec}).to_string());
    ns.kubectl("rollout status deploy/d --timeout=150s");
    ns.kubectl("set env deploy/d VERSION=2");
    ns.kubectl("rollout status deploy/d --timeout=150s");
    until("the old pods to go", || items(&ns.get("pods", "")["items"]).len() == 3);
    assert_eq!(ns.exec("deploy/d", "echo $VERSION"), "2");
}

#[test]
fn a_runtime_class_picks_the_handler() {
    let ns = Space::new();
    for (class, handler) in [("known", "runc"), ("unknown", "absent")] {
        let name = format!("{}-{class}", ns.name);
        api::create("/apis/node.k8s.io/v1/runtimeclasses", &json!({"metadata": {"name": name}, "handler": handler}));
        ns.pod(class, &format!("spec: {{runtimeClassName: {name}}}"));
    }
    ns.ready("known");
    ns.event("FailedCreatePodSandBox", "absent");
}

#[test]
fn a_deleted_pod_leaves_nothing() {
    let ns = Space::new();
    let pod = ns.run("p", &format!("{{{SHARED}, spec: {{volumes: [{{name: v, emptyDir: {{medium: Memory}}}}]}}}}"));
    let uid = text(&pod["metadata"]["uid"]);
    let traces = format!(
        "find /var/lib/kubelet/pods /var/log/pods /var/log/containers /sys/fs/cgroup -name '*{uid}*' -o -lname '*{uid}*' || true
         grep {uid} /proc/mounts || true; ctr -n k8s.io containers ls -q 'labels.\"io.kubernetes.pod.uid\"==\"{uid}\"'"
    );
    assert!(sh(&traces).lines().count() >= 8);
    ns.remove("p");
    until("the clean-up", || sh(&traces).is_empty());
}

#[test]
fn of_many_deleted_pods_only_a_few_outlast_their_objects() {
    let ns = Space::alone();
    let names: Vec<String> = (0..12).map(|n| format!("p{n}")).collect();
    names.iter().for_each(|name| drop(ns.pod(name, "")));
    let pods: Vec<_> = names.iter().map(|name| ns.ready(name)).collect();
    let dirs: Vec<_> =
        pods.iter().map(|pod| format!("/var/lib/kubelet/pods/{}", text(&pod["metadata"]["uid"]))).collect();
    // A foreign mount makes the removal of the pod's files hang.
    let mounts: Vec<_> = (dirs.iter())
        .map(|dir| {
            sh(&format!("mkdir {dir}/foreign; mount -t tmpfs tmpfs {dir}/foreign"));
            Afterwards(format!("umount {dir}/foreign"))
        })
        .collect();
    let left = || items(&ns.get("pods", "")["items"]).len();
    ns.kubectl("delete pods --all --wait=false");
    until("four to go", || left() <= 8);
    stays("the others", 2, || left() == 8);
    until("the end of the wait", || left() == 0);
    drop(mounts);
    until("the clean-up", || dirs.iter().all(|dir| !std::fs::exists(dir).unwrap()));
}

#[test]
fn a_deleted_pods_last_lines_outlast_its_object_and_then_go() {
    let ns = Space::new();
    ns.run("p", "run: trap 'echo farewell; exit' TERM; while sleep .1; do :; done");
    let link = format!("/var/log/containers/p_{}_main-*.log", ns.name);
    // The reader waits for the pod's directory, which goes with the containers, and not for a time.
    let dir = format!("/var/lib/kubelet/pods/{}", text(&ns.get("pods", "p")["metadata"]["uid"]));
    let last = sh(&format!(
        "kubectl -n {} delete pod p --wait=false; while [ -e {dir} ]; do sleep .05; done; cat {link}",
        ns.name
    ));
    assert!(last.ends_with("farewell"), "{last}");
    until("the logs to go", || {
        sh(&format!("find /var/log/containers /var/log/pods -name '{0}_p_*' -o -name 'p_{0}_*'", ns.name)).is_empty()
    });
}
