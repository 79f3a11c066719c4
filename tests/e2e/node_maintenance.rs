//! Eviction, garbage collection, log rotation, the node's own limits, and its shutdown.

use crate::harness::*;

const QUICK_RELIEF: &str = "evictionPressureTransitionPeriod: 1s";

/// A pod that writes so many MiB to an emptyDir with these fields.
fn filling(mebibytes: u32, empty_dir: &str) -> String {
    let volume = format!(
        "volumeMounts: [{{name: v, mountPath: /v}}], spec: {{volumes: [{{name: v, emptyDir: {{{empty_dir}}}}}]}}"
    );
    format!("{{run: 'dd if=/dev/zero of=/v/f bs=1M count={mebibytes}; {IDLE}', {volume}}}")
}

#[track_caller]
fn evicted(ns: &Space, name: &str, cause: &str) -> Value {
    let pod = ns.ended(name);
    assert!(
        pod["status"]["reason"] == "Evicted" && text(&pod["status"]["message"]).contains(cause),
        "{}",
        pod["status"]
    );
    pod
}

#[test]
fn a_pod_over_its_storage_limit_is_evicted() {
    let ns = Space::new();
    ns.pod("volume", &filling(5, "sizeLimit: 1Mi"));
    ns.pod("layer", &format!("{{run: 'dd if=/dev/zero of=/tmp/f bs=1M count=5; {IDLE}', resources: {{limits: {{ephemeral-storage: 1Mi}}}}}}"));
    ns.run("within", &filling(1, "sizeLimit: 5Mi"));
    let pod = evicted(&ns, "volume", "Usage of EmptyDir volume \"v\" exceeds the limit \"1Mi\"");
    evicted(&ns, "layer", "ephemeral local storage usage exceeds");
    until("its files to go", || {
        !std::fs::exists(format!("/var/lib/kubelet/pods/{}", text(&pod["metadata"]["uid"]))).unwrap()
    });
    assert!(holds(&ns.get("pods", "within"), "Ready"));
}

#[test]
fn a_lack_of_memory_evicts_the_hog_and_keeps_best_effort_pods_out() {
    let ns = Space::alone();
    // Pods get 500 MiB, whatever else the machine does, and are short above 200.
    let reserved = sh("awk '/MemTotal/ { print $2 - 500 * 1024 }' /proc/meminfo");
    agent::restart(
        &format!("{{kubeReserved: {{memory: {reserved}Ki}}, evictionHard: {{memory.available: 300Mi}}}}"),
        "",
    );
    ns.run("modest", "resources: {requests: {memory: 32Mi}}");
    ns.pod(
        "hog",
        &merged(
            yaml(&filling(190, "medium: Memory")),
            yaml("run: dd if=/dev/zero of=/v/f bs=1M count=190; head -c 50m /dev/zero >/dev/shm/f; sleep 999"),
        )
        .to_string(),
    );
    assert!(holds(&evicted(&ns, "hog", "The node was low on resource: memory"), "DisruptionTarget"));
    until("the condition", || holds(&api::node(), "MemoryPressure"));
    ns.pod("unwelcome", "spec: {nodeName: node-a}");
    evicted(&ns, "unwelcome", "The node had condition: [MemoryPressure]");
    ns.run("welcome", "{resources: {requests: {memory: 8Mi}}, spec: {nodeName: node-a}}");
    assert!(holds(&ns.get("pods", "modest"), "Ready"));
    assert!(
        text(&api::from_node("/metrics"))
            .contains("kubelet_evictions{eviction_signal=\"allocatableMemory.available\"} 1")
    );
}

/// The pods' memory, which is the machine's less `reserved` KiB, is short above 100 MiB.
fn short_above_100_mebibytes(reserved: &str) -> String {
    format!("{{kubeReserved: {{memory: {reserved}Ki}}, evictionHard: {{memory.available: 200Mi}}}}")
}

const ALL_BUT_300_MEBIBYTES: &str = "awk '/MemTotal/ { print $2 - 300 * 1024 }' /proc/meminfo";

fn assert_a_reader_stays(ns: &Space) {
    // Direct writes leave nothing in the cache, and each part of 30 MiB is active once it has been read a few times.
    let script = "for part in 1 2 3 4 5 6; do dd if=/dev/zero of=/v/$part bs=1M count=30 oflag=direct; \
                  cat /v/$part /v/$part /v/$part >/dev/null; sleep 1; done; sleep 3";
    let pod = ns.finish("reader", &merged(yaml(&filling(0, "")), json!({"run": script})).to_string());
    assert_eq!(pod["status"]["phase"], "Succeeded", "{}", pod["status"]);
    assert!(!holds(&api::get(&api::node_path(ns.node)), "MemoryPressure"));
}

#[test]
fn page_cache_evicts_no_pod() {
    let ns = Space::alone();
    agent::restart(&short_above_100_mebibytes(&sh(ALL_BUT_300_MEBIBYTES)), "");
    assert_a_reader_stays(&ns);
}

#[test]
fn page_cache_evicts_no_pod_on_cgroup_v2() {
    let ns = Space::alone_in_guest();
    api::await_empty(guest::NAME);
    guest::restart_agent(&short_above_100_mebibytes(&guest::run(ALL_BUT_300_MEBIBYTES)), "");
    assert_a_reader_stays(&ns);
}

#[test]
fn a_full_disk_evicts_the_pod_that_filled_it() {
    let ns = Space::alone();
    sh("mkdir -p /run/small; mount -t tmpfs -o size=16M tmpfs /run/small");
    let _disk = Afterwards("umount -Rl /run/small".into());
    agent::restart(&format!("{{evictionHard: {{nodefs.available: 30%}}, {QUICK_RELIEF}}}"), "--root-dir=/run/small");
    ns.run("modest", &filling(1, ""));
    ns.pod("hog", &filling(99, ""));
    evicted(&ns, "hog", "The node was low on resource: ephemeral-storage");
    until("relief", || !holds(&api::node(), "DiskPressure"));
    assert!(holds(&ns.get("pods", "modest"), "Ready"));
    ns.remove("modest");
}

#[test]
fn a_soft_eviction_is_graceful_and_spares_critical_pods() {
    let ns = Space::alone();
    ns.run("polite", "run: trap 'sleep 3; exit 0' TERM; sleep 999 & wait");
    ns.run("critical", "spec: {priorityClassName: system-cluster-critical}");
    let soft = "evictionSoft: {pid.available: 99.99%}, evictionSoftGracePeriod: {pid.available: 1s}";
    agent::restart(&format!("{{{soft}, evictionMaxPodGracePeriod: 60}}"), "");
    assert_eq!(main_status(&evicted(&ns, "polite", "resource: pids"))["state"]["terminated"]["exitCode"], 0);
    until("the agent to give up", || agent::log().contains("has no pod that may be evicted"));
    assert!(holds(&ns.get("pods", "critical"), "Ready"));
}

#[test]
fn unused_images_and_orphaned_logs_are_collected() {
    let ns = Space::alone();
    sh(
        r#"scripts/image localhost:5000/spent:1 '{"Labels": {"spent": "yes"}}'; mkdir -p /var/log/pods/ns_gone_1234/main"#,
    );
    ns.finish("spent", "{image: 'localhost:5000/spent:1', run: 'true'}");
    ns.run("running", "");
    ns.remove("spent");
    agent::restart("{imageGCHighThresholdPercent: 1, imageGCLowThresholdPercent: 0, imageMinimumGCAge: 1s}", "");
    let images = || sh("ctr -n k8s.io images ls -q");
    until("the image to go", || !images().contains("spent"));
    until("the complaint that it was not enough", || find_event("default", "ImageGCFailed", "").is_some());
    assert!(images().contains(IMAGE) && images().contains("pause"));
    assert!(!std::fs::exists("/var/log/pods/ns_gone_1234").unwrap());
}

#[test]
fn logs_rotate_under_a_fast_writer_and_a_slow_follower_loses_no_line() {
    let ns = Space::alone();
    agent::restart("{containerLogMaxSize: 500Ki, containerLogMaxFiles: 99}", "");
    let script = "echo 0; until [ -e /tmp/go ]; do sleep .1; done; for n in $(seq 60); do yes \"$n$(printf %999s)\" | head -300; sleep .1; done";
    let uid = ns.run("p", &format!("{{run: '{script}', spec: {{restartPolicy: Never}}}}"))["metadata"]["uid"].take();
    // After its first line, the follower reads nothing until the writer has ended.
    let stall = format!(
        "kubectl -n {0} exec p -- touch /tmp/go; kubectl -n {0} wait pod/p --for=jsonpath={{.status.phase}}=Succeeded --timeout=150s",
        ns.name
    );
    let counts = ns.kubectl(&format!("logs -f p | {{ read -r; ({stall}) >/dev/null </dev/null; uniq -c; }}"));
    assert_eq!(
        counts.split_whitespace().collect::<Vec<_>>(),
        Vec::from_iter((1..=60).flat_map(|n| ["300".into(), n.to_string()]))
    );
    until("compressed files", || sh(&format!("ls /var/log/pods/*{}/main", text(&uid))).matches(".gz").count() >= 2);

    agent::restart("{containerLogMaxSize: 10Ki, containerLogMaxFiles: 3}", "");
    let uid = ns.run("few", "run: while sleep .1; do printf '%20000s\\n'; done")["metadata"]["uid"].take();
    let mut seen = std::collections::BTreeSet::new();
    let dir = format!("/var/log/pods/*{}/main", text(&uid));
    until("many rotations", || {
        seen.extend(sh(&format!("ls {dir}")).lines().filter(|name| name.len() > "0.log".len()).map(String::from));
        seen.iter().filter(|name| !name.contains(".gz") && !name.contains(".tmp")).count() > 2
    });
    until("few files", || sh(&format!("ls {dir}")).lines().count() <= 3);
}

#[test]
fn reservations_pid_limits_and_kernel_defaults_are_enforced() {
    let ns = Space::alone();
    let file = |v1: &str, v2: &str| sh(&format!("cd /sys/fs/cgroup; cat {v1} 2>/dev/null || cat {v2}"));
    sh(
        "cd /sys/fs/cgroup; if [ -d memory ]; then mkdir -p memory/daemons; else mkdir -p daemons; fi; echo 0 >/proc/sys/kernel/panic",
    );
    let refusal = attempt(
        &format!("timeout 60 {KEELET} --port=10350 --healthz-port=0 --fail-swap-on=false --protect-kernel-defaults"),
        b"",
    );
    assert!(String::from_utf8_lossy(&refusal.stderr).contains("the sysctl kernel.panic is 0; set it to 10"));

    let enforced = "enforceNodeAllocatable: [pods, kube-reserved], kubeReservedCgroup: /daemons";
    agent::restart(&format!("{{{enforced}, kubeReserved: {{memory: 256Mi}}, podPidsLimit: 64}}"), "");
    assert_eq!(sh("cat /proc/sys/kernel/panic"), "10");
    assert_eq!(file("memory/daemons/memory.limit_in_bytes", "daemons/memory.max"), (256 << 20).to_string());
    let all: i64 = sh("awk '/MemTotal/ { print $2 }' /proc/meminfo").parse().unwrap();
    assert_eq!(
        file("memory/kubepods/memory.limit_in_bytes", "kubepods/memory.max"),
        ((all << 10) - (256 << 20)).to_string()
    );
    let limit = format!("kubepods/besteffort/pod{}/pids.max", text(&ns.run("p", "")["metadata"]["uid"]));
    assert_eq!(file(&format!("pids/{limit}"), &limit), "64");
}

#[test]
fn swap_is_shared_out_and_a_shutdown_waits_for_the_pods() {
    let ns = Space::alone_in_guest();
    guest::run("fallocate -l 64M /swap; chmod 600 /swap; mkswap /swap; swapon /swap; mkdir -p /var/order");
    guest::restart_agent(
        "{memorySwap: {swapBehavior: LimitedSwap}, shutdownGracePeriod: 200s, shutdownGracePeriodCriticalPods: 100s}",
        "",
    );
    let noting = |name: &str, more: &str| {
        let script = format!(
            "trap \"sleep 2; echo {name} >>/v/log; sync; exit\" TERM; cat /sys/fs/cgroup/memory.swap.max; sleep 9999 & wait"
        );
        let spec = format!("{{volumes: [{{name: v, hostPath: {{path: /var/order}}}}], {more}}}");
        format!(
            "{{run: '{script}', resources: {{requests: {{memory: 500Mi}}}}, volumeMounts: [{{name: v, mountPath: /v}}], spec: {spec}}}"
        )
    };
    ns.pod("critical", &noting("critical", "priorityClassName: system-node-critical"));
    ns.pod("plain", &noting("plain", ""));
    let swap = |name| wait_for("its swap limit", || ns.logs(name, "").trim().parse::<i64>().ok()) >> 20;
    assert_eq!([swap("critical"), swap("plain")], [0, 16]);

    until("the inhibitor", || guest::run("systemd-inhibit --list").contains("kubelet"));
    guest::run(
        "busctl call org.freedesktop.login1 /org/freedesktop/login1 org.freedesktop.login1.Manager PowerOff b false",
    );
    for name in ["plain", "critical"] {
        let pod = ns.ended(name);
        assert!(pod["status"]["reason"] == "Terminated" && holds(&pod, "DisruptionTarget"));
    }
    assert!(
        text(&condition(&api::get(&api::node_path(guest::NAME)), "Ready")["message"]).contains("node is shutting down")
    );
    until("the machine to go down", || guest::attempt("true").is_err());
    guest::power_off();
    guest::power_on();
    assert_eq!(guest::run("cat /var/order/log; rm /swap"), "plain\ncritical");
}
