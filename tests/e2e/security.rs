//! Isolation that needs the guest's kernel, or its containerd 2 and runc.

use crate::harness::*;
use crate::storage::mounting;

#[test]
fn an_apparmor_profile_denies_a_write_and_one_that_is_missing_keeps_the_container_from_starting() {
    let ns = Space::in_guest();
    guest::write(
        "/run/profile",
        "profile no-tmp flags=(attach_disconnected) {\n file,\n signal,\n deny /tmp/** w,\n}\n",
    );
    guest::run("apparmor_parser --replace /run/profile");
    let confined = |profile: &str| {
        format!(
            "{{run: 'cat /proc/self/attr/current; touch /allowed && echo allowed; touch /tmp/file 2>&1; true', \
             spec: {{securityContext: {{appArmorProfile: {{type: Localhost, localhostProfile: {profile}}}}}}}}}"
        )
    };
    ns.pod("missing", &confined("missing"));
    assert_eq!(ns.output("p", &confined("no-tmp")), "no-tmp (enforce)\nallowed\ntouch: /tmp/file: Permission denied");
    assert!(ns.waiting("missing", "CreateContainerError").contains("apparmor profile not found"));
}

#[test]
fn each_user_namespace_has_ids_of_its_own_and_its_volumes_are_mapped_back() {
    let ns = Space::in_guest();
    let dir = format!("/var/lib/{}", ns.name);
    let script =
        "touch /v/$HOSTNAME; stat -c %u /v/$HOSTNAME; cat /proc/self/uid_map /proc/self/gid_map; exec sleep 600";
    let volume = format!("hostPath: {{path: {dir}, type: DirectoryOrCreate}}");
    let pods = ["a", "b"];
    pods.iter().for_each(|name| drop(ns.pod(name, &mounting(&volume, script, "spec: {hostUsers: false}"))));
    let first_ids = pods.map(|name| {
        ns.ready(name);
        let printed = wait_for("the maps", || Some(ns.logs(name, "")).filter(|logs| logs.lines().count() == 3));
        let numbers: Vec<u32> = printed.split_whitespace().map(|number| number.parse().unwrap()).collect();
        assert_eq!(numbers, [0, 0, numbers[2], 65536, 0, numbers[2], 65536]);
        numbers[2]
    });
    assert!(first_ids[0].abs_diff(first_ids[1]) >= 65536 && first_ids.iter().all(|id| *id >= 65536), "{first_ids:?}");
    assert_eq!(guest::run(&format!("stat -c %u {dir}/a {dir}/b")), "0\n0");
}

#[test]
fn a_recursive_read_only_mount_covers_the_mounts_below_it() {
    let ns = Space::in_guest();
    let dir = format!("/var/lib/{}", ns.name);
    guest::run(&format!("mkdir -p {dir}/below; mount -t tmpfs tmpfs {dir}/below"));
    let mounts = "volumeMounts:
        - {name: v, mountPath: /plain, readOnly: true}
        - {name: v, mountPath: /recursive, readOnly: true, recursiveReadOnly: IfPossible}";
    let script = "touch /plain/below/file /recursive/below/file 2>&1; true";
    let output = ns.output("p", &mounting(&format!("hostPath: {{path: {dir}}}"), script, mounts));
    assert_eq!(output, "touch: /recursive/below/file: Read-only file system");
    let pod = ns.get("pods", "p");
    let reported = items(&main_status(&pod)["volumeMounts"]).iter().map(|mount| text(&mount["recursiveReadOnly"]));
    assert_eq!(Vec::from_iter(reported), ["Disabled", "Enabled"]);
}

#[test]
fn the_strict_policy_keeps_an_images_groups_from_its_user() {
    let ns = Space::new();
    let image = format!("localhost:5000/{}:1", ns.name);
    sh(&format!("echo secret:x:50000:nobody >$TMPDIR/group; scripts/image {image} '{{}}' $TMPDIR/group=etc/group"));
    for (policy, groups) in [("Merge", vec![7, 50000, 65534]), ("Strict", vec![7, 65534])] {
        let name = policy.to_lowercase();
        let context = format!("{{runAsUser: 65534, supplementalGroups: [7], supplementalGroupsPolicy: {policy}}}");
        let pod = format!("{{image: '{image}', run: id -G, spec: {{securityContext: {context}}}}}");
        let mut printed: Vec<u32> = ns.output(&name, &pod).split(' ').map(|id| id.parse().unwrap()).collect();
        printed.sort();
        assert_eq!(printed, groups);
        let mut reported = main_status(&ns.get("pods", &name))["user"]["linux"]["supplementalGroups"].clone();
        reported.as_array_mut().unwrap().sort_by_key(Value::as_u64);
        assert_eq!(reported, json!(groups));
    }
}
