//! Classes of service and limits, under both cgroup drivers.

use crate::harness::*;

const LIMITED: &str = "resources: {requests: {cpu: 20m, memory: 32Mi}, limits: {cpu: 500m, memory: 64Mi}}";

#[test]
fn limits_reach_the_container_and_its_pod() {
    let ns = Space::new();
    let uid = ns.run("p", LIMITED)["metadata"]["uid"].take();
    let files: &[_] = match std::fs::exists("/sys/fs/cgroup/memory").unwrap() {
        true => &[("memory", "memory.limit_in_bytes", "67108864"), ("cpu*", "cpu.cfs_quota_us", "50000")],
        false => &[(".", "memory.max", "67108864"), (".", "cpu.max", "50000 100000")],
    };
    for (hierarchy, file, value) in files {
        let of_pod = format!("/sys/fs/cgroup/{hierarchy}/kubepods/burstable/pod{}", text(&uid));
        assert_eq!(sh(&format!("cat {of_pod}/{file} | sort -u")), *value);
        assert_eq!(ns.exec("p", &format!("cat /sys/fs/cgroup/{hierarchy}/{file} | sort -u")), *value);
    }
}

#[test]
fn a_container_over_its_limit_is_oom_killed() {
    let ns = Space::new();
    let pod = ns.finish(
        "p",
        "{run: sleep 1; dd if=/dev/zero of=/dev/null bs=200M count=1, resources: {limits: {memory: 32Mi}}}",
    );
    assert_eq!(main_status(&pod)["state"]["terminated"]["reason"], "OOMKilled");
}

#[test]
fn systemd_keeps_a_pods_slice_on_cgroup_v2() {
    let ns = Space::in_guest();
    ns.pod("guaranteed", "resources: {limits: {cpu: 100m, memory: 64Mi}}");
    let uid = text(&ns.run("p", LIMITED)["metadata"]["uid"]).replace('-', "_");
    let slice = format!("/sys/fs/cgroup/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{uid}.slice");
    let inside = "cd /sys/fs/cgroup; cat memory.max memory.oom.group memory.swap.max /proc/1/oom_score_adj";
    assert_eq!(ns.exec("p", inside), "67108864\n1\n0\n984");
    let limits = guest::run(&format!("systemctl daemon-reload; cd {slice}; cat memory.max cpu.max cpu.weight"));
    assert_eq!(limits, "67108864\n50000 100000\n1");
    ns.ready("guaranteed");
    assert_eq!(ns.exec("guaranteed", "cat /proc/1/oom_score_adj"), "-997");
    assert_eq!(guest::run("cat /proc/$(systemctl show -P MainPID agent)/oom_score_adj"), "-999");
    ns.remove("p");
    guest::run(&format!("test ! -e {slice}"));
}
