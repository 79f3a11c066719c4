//! local volumes, and with them what all disks share: formatting, groups, access modes and expansion.

use super::*;

/// A loop device on a sparse file.
struct Disk {
    device: String,
    _detach: Afterwards,
}

impl Disk {
    /// `prepare` is a script, in which `$disk` is the device.
    fn new(prepare: &str) -> Self {
        let file = sh("mktemp");
        let device = sh(&format!("truncate -s 32M {file}; losetup --find --show {file}"));
        let disk = Self { _detach: Afterwards(format!("losetup --detach {device}")), device };
        sh(&format!("disk={}; {prepare}", disk.device));
        disk
    }

    fn source(&self) -> String {
        format!("local: {{path: {}}}", self.device)
    }

    fn await_release(&self) {
        until("the unmount", || !is_mounted(&format!("{} ", self.device)));
    }
}

#[test]
fn the_example_binds_a_directory() {
    let ns = Space::new();
    let dir = sh("mktemp -d");
    assert_example_works(&ns, "local", &[("/mnt/example", &dir)]);
    assert_eq!(sh(&format!("cat {dir}/log")), "hello");
}

#[test]
fn a_blank_disk_is_formatted_once_and_takes_groups_and_options() {
    let ns = Space::new();
    let disk = Disk::new(":");
    claim(&ns, &format!("{}, mountOptions: [noexec]", disk.source()));
    api::patch(
        &format!("/api/v1/persistentvolumes/{}", ns.name),
        &yaml("metadata: {annotations: {pv.beta.kubernetes.io/gid: '77'}}"),
    );
    let in_group = |policy| format!("spec: {{securityContext: {{fsGroup: 5, fsGroupChangePolicy: {policy}}}}}");
    let first = "echo kept >/v/f; chgrp 0 /v/f; stat -c '%g %a' /v; id -G | grep -ow 77; grep ' /v ' /proc/mounts | grep -o noexec";
    assert_eq!(ns.output("first", &mounting(CLAIM, first, &in_group("Always"))), "5 2775\n77\nnoexec");
    disk.await_release();
    assert_eq!(ns.output("trusting", &mounting(CLAIM, "stat -c %g /v/f", &in_group("OnRootMismatch"))), "0");
    disk.await_release();
    assert_eq!(ns.output("thorough", &mounting(CLAIM, "stat -c %g /v/f", &in_group("Always"))), "5");
    disk.await_release();
    assert_eq!(
        ns.output("reader", &mounting(READ_ONLY_CLAIM, "cat /v/f; touch /v/g 2>&1 | grep -c Read-only", "")),
        "kept\n1"
    );
    disk.await_release();
}

#[test]
fn a_disk_with_any_trace_is_left_alone() {
    let cases = [
        ("mkfs.ext4 -q -b 1024 $disk; wipefs -qa $disk", "looks damaged"),
        ("mkswap $disk", "holds swap"),
        (r"printf '\125\252' | dd of=$disk bs=1 seek=510", "has a dos partition table"),
        ("mkfs.ext4 -q $disk; mkdir /run/occupied; mount -o ro $disk /run/occupied", "is busy"),
    ];
    let _unmount = Afterwards("umount /run/occupied".into());
    for (prepare, cause) in cases {
        let ns = Space::new();
        let disk = Disk::new(prepare);
        let checksum = || sh(&format!("sha256sum {}", disk.device));
        let before = checksum();
        claim(&ns, &disk.source());
        ns.pod("p", &mounting(CLAIM, IDLE, ""));
        ns.event("FailedMount", cause);
        ns.remove("p");
        assert_eq!(checksum(), before);
        assert!(
            !std::fs::exists(format!("/var/lib/kubelet/plugins/kubernetes.io/local-volume/mounts/{}", ns.name))
                .unwrap()
        );
    }
}

#[test]
fn a_format_that_outlives_keelet_is_awaited_and_one_that_broke_off_is_redone() {
    let ns = Space::alone();
    let disk = Disk::new(":");
    let dir = sh("mktemp -d");
    let first_breaks_off = format!(
        "#!/bin/sh\necho start >>{dir}/log; /usr/sbin/mkfs.ext4 \"$@\"; [ ! -e {dir}/go ] || exit 0
         wipefs -qa {}; touch {dir}/stuck; until [ -e {dir}/go ]; do sleep 0.1; done; echo end >>{dir}/log",
        disk.device
    );
    sh(&format!("printf %s {} >{dir}/mkfs.ext4; chmod +x {dir}/mkfs.ext4", quoted(&first_breaks_off)));
    agent::stop(agent::Signal::TERM);
    agent::launch("", &format!("env PATH={dir}:\"$PATH\" {KEELET} --config={} {}", agent::CONFIG, agent::IN_CLUSTER));
    claim(&ns, &disk.source());
    ns.pod("p", &mounting(CLAIM, IDLE, ""));
    until("the first mkfs", || std::fs::exists(format!("{dir}/stuck")).unwrap());
    agent::send(agent::Signal::KILL);
    stays("the wait for it", 3, || sh(&format!("cat {dir}/log")) == "start");
    sh(&format!("touch {dir}/go"));
    ns.ready("p");
    assert_eq!(sh(&format!("cat {dir}/log; ls {RECORDS} | grep -c format || true")), "start\nend\nstart\n0");
    ns.remove("p");
    disk.await_release();
}

#[test]
fn a_raw_device_is_held_and_let_go() {
    let ns = Space::new();
    let disk = Disk::new(":");
    claim(&ns, &format!("{}, volumeMode: Block", disk.source()));
    ns.pod("confused", &mounting(CLAIM, IDLE, ""));
    ns.event("FailedMount", "volumeMode Block, but is specified in volumeMounts");
    let uid = ns.run("writer", &mounting(CLAIM, IDLE, AS_DEVICE))["metadata"]["uid"].take();
    ns.exec("writer", "printf raw | dd of=/dev/v conv=fsync 2>&1");
    assert!(sh("losetup --list").contains(text(&uid)));
    let reader = "head -c 3 /dev/v; { echo x >/dev/v; } 2>/dev/null || echo ' only'";
    assert_eq!(ns.output("reader", &mounting(READ_ONLY_CLAIM, reader, AS_DEVICE)), "raw only");
    ns.remove("writer");
    assert!(!sh("losetup --list").contains(text(&uid)) && !is_mounted(text(&uid)));
}

#[test]
fn a_volume_for_one_pod_makes_the_next_wait() {
    let ns = Space::new();
    claim(&ns, &format!("local: {{path: {}}}, accessModes: [ReadWriteOncePod]", sh("mktemp -d")));
    ns.run("first", &mounting(CLAIM, IDLE, ""));
    ns.pod("second", &mounting(CLAIM, IDLE, &format!("spec: {{nodeName: {NODE}}}")));
    ns.event("FailedMount", "ReadWriteOncePod");
    ns.remove("first");
    ns.ready("second");
}

#[test]
fn an_ephemeral_claim_must_be_the_pods_own() {
    let ns = Space::new();
    offer(&ns, &format!("hostPath: {{path: {}}}", sh("dir=$(mktemp -d); echo own >$dir/f; echo $dir")));
    let spec = |volume: &str| {
        format!("spec: {{accessModes: [ReadWriteOnce], volumeName: {volume}, resources: {{requests: {{storage: 1}}}}}}")
    };
    let ephemeral = |volume| format!("ephemeral: {{volumeClaimTemplate: {{{}}}}}", spec(volume));
    assert_eq!(ns.output("p", &mounting(&ephemeral(&ns.name), "cat /v/f", "")), "own");
    ns.create("persistentvolumeclaims", "thief-v", &spec("other"));
    ns.pod("thief", &mounting(&ephemeral("other"), IDLE, &format!("spec: {{nodeName: {NODE}}}")));
    ns.event("FailedMount", "was not created for this pod");
}

/// The field of a PersistentVolume for one requirement. `list` is `matchExpressions` or `matchFields`.
fn node_affinity(list: &str, key: &str, value: &str) -> String {
    let term = format!("{{{list}: [{{key: {key}, operator: In, values: [{value}]}}]}}");
    format!("nodeAffinity: {{required: {{nodeSelectorTerms: [{term}]}}}}")
}

#[test]
fn another_nodes_volume_is_refused() {
    let disk = Disk::new(":");
    let dir = sh("mktemp -d");
    let by_label = node_affinity("matchExpressions", "kubernetes.io/hostname", "elsewhere");
    let by_name = node_affinity("matchFields", "metadata.name", "elsewhere");
    let cases = [
        (format!("{}, {by_label}", disk.source()), "{}"),
        (format!("{}, {by_name}", disk.source()), "{}"),
        (format!("{}, volumeMode: Block, {by_label}", disk.source()), AS_DEVICE),
        (format!("hostPath: {{path: {dir}/new, type: DirectoryOrCreate}}, {by_label}"), "{}"),
        (format!("csi: {{driver: absent.example.com, volumeHandle: h}}, {by_label}"), "{}"),
    ];
    for (fields, more) in cases {
        let ns = Space::new();
        claim(&ns, &fields);
        let more = merged(yaml(more), json!({"spec": {"nodeName": NODE}}));
        ns.pod("p", &mounting(CLAIM, IDLE, &more.to_string()));
        ns.event("FailedMount", "MountVolume.NodeAffinity check failed");
        assert_eq!(in_use(&ns, "absent.example.com"), [""; 0]);
        ns.remove("p");
    }
    assert_eq!(sh(&format!("tr -d '\\0' <{} | wc -c; ls {dir}", disk.device)), "0");
}

#[test]
fn a_label_admits_a_volume_and_its_loss_takes_none_from_a_running_pod() {
    let ns = Space::alone();
    let key = format!("example.com/{}", ns.name);
    let label = |value: Value| api::patch(&api::node_path(NODE), &json!({"metadata": {"labels": {&key: value}}}));
    claim(&ns, &format!("local: {{path: {}}}, {}", sh("mktemp -d"), node_affinity("matchExpressions", &key, "here")));
    let pod = mounting(CLAIM, &format!("echo run >>/v/f; {IDLE}"), &format!("spec: {{nodeName: {NODE}}}"));
    ns.pod("p", &pod);
    ns.event("FailedMount", "no matching NodeSelectorTerms");
    label("here".into());
    ns.ready("p");

    label(Value::Null);
    agent::restart("", "");
    ns.pod("late", &pod);
    until("exec", || attempt(&format!("kubectl -n {} exec p -- true", ns.name), b"").status.success());
    ns.end_container("p");
    ns.wait("p", "a restart", |pod| main_status(pod)["restartCount"] == 1 && holds(pod, "Ready"));
    until("its second run", || ns.exec("p", "cat /v/f") == "run\nrun");
    until("the refusal", || explain(&format!("{}/late", ns.name)).contains("no matching NodeSelectorTerms"));
}

#[test]
fn a_raw_device_is_let_go_after_its_node_has_vanished() {
    let ns = Space::new();
    let disk = Disk::new(":");
    let dir = sh("mktemp -d");
    sh(&format!("cp -a {} {dir}/disk", disk.device));
    claim(&ns, &format!("local: {{path: {dir}/disk}}, volumeMode: Block"));
    let uid = ns.run("p", &mounting(CLAIM, IDLE, AS_DEVICE))["metadata"]["uid"].take();
    sh(&format!("rm {dir}/disk"));
    ns.remove("p");
    assert!(!sh("losetup --list").contains(text(&uid)) && !is_mounted(text(&uid)));
}
