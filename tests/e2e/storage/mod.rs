//! Volumes that outlive a pod. RBD, iSCSI and NFS need the guest's kernel.

mod csi;
mod csi_driver;
mod fc;
mod flex;
mod iscsi;
mod local;
mod nfs;
mod rbd;
mod rbd_fencing;

use std::process::Stdio;

use crate::harness::*;

const RECORDS: &str = "/var/lib/kubelet/keelet/volumes";

/// The short form of a pod that has one volume at /v. `more` is YAML that is laid over it.
pub fn mounting(volume: &str, script: &str, more: &str) -> String {
    let volume = merged(json!({"name": "v"}), yaml(&format!("{{{volume}}}")));
    let spec = json!({"volumes": [volume], "automountServiceAccountToken": false});
    let pod = json!({"run": script, "volumeMounts": [{"name": "v", "mountPath": "/v"}], "spec": spec});
    merged(pod, yaml(more)).to_string()
}

pub const CLAIM: &str = "persistentVolumeClaim: {claimName: c}";
const READ_ONLY_CLAIM: &str = "persistentVolumeClaim: {claimName: c, readOnly: true}";
/// The scheduler would keep pods that name one inline disk apart.
const ON_GUEST: &str = "spec: {nodeName: node-b}";
const AS_DEVICE: &str = "{volumeMounts: [], volumeDevices: [{name: v, devicePath: /dev/v}]}";

/// Makes a PersistentVolume with the namespace's name from fields of its spec.
fn offer(ns: &Space, fields: &str) -> Value {
    let node = json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [ns.node]}]});
    let spec = json!({
        "accessModes": ["ReadWriteOnce"],
        "capacity": {"storage": "32Mi"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [node]}},
    });
    let spec = merged(spec, yaml(&format!("{{{fields}}}")));
    api::create("/api/v1/persistentvolumes", &json!({"metadata": {"name": ns.name}, "spec": spec}))["spec"].take()
}

/// The same, with the claim `c` bound to it.
pub fn claim(ns: &Space, fields: &str) {
    let volume = offer(ns, fields);
    let spec = json!({
        "accessModes": volume["accessModes"],
        "volumeMode": volume["volumeMode"],
        "volumeName": ns.name,
        "resources": {"requests": {"storage": "32Mi"}},
    });
    ns.create("persistentvolumeclaims", "c", &json!({"spec": spec}).to_string());
    until("a bound claim", || ns.get("persistentvolumeclaims", "c")["status"]["phase"] == "Bound");
}

/// Does a resizer's part, and waits until the node has done its own for this pod.
fn expand(ns: &Space, pod: &str, volume: &str, claim: &str) {
    api::patch(&format!("/api/v1/persistentvolumes/{volume}"), &yaml("spec: {capacity: {storage: 64Mi}}"));
    let pending = "status:
        allocatedResources: {storage: 64Mi}
        allocatedResourceStatuses: {storage: NodeResizePending}
        conditions: [{type: FileSystemResizePending, status: 'True'}]";
    ns.patch("persistentvolumeclaims", &format!("{claim}/status"), pending);
    ns.patch("pods", pod, "metadata: {annotations: {sync: now}}");
    let status = || ns.get("persistentvolumeclaims", claim)["status"].take();
    until("the new capacity", || status()["capacity"]["storage"] == "64Mi");
    assert_eq!((&status()["allocatedResourceStatuses"], &status()["conditions"]), (&Value::Null, &Value::Null));
}

/// The names in the Node's `volumesInUse` that have this text.
fn in_use(ns: &Space, part: &str) -> Vec<String> {
    let node = api::get(&api::node_path(ns.node));
    items(&node["status"]["volumesInUse"]).iter().map(text).filter(|name| name.contains(part)).map(Into::into).collect()
}

fn is_mounted(part: &str) -> bool {
    std::fs::read_to_string("/proc/self/mountinfo").unwrap().contains(part)
}

/// Applies one of `examples/storage` with some text replaced. Its pod has the example's name.
fn apply_example(ns: &Space, name: &str, replacements: &[(&str, &str)]) {
    let common = [
        ("image: busybox", format!("image: {IMAGE}")),
        ("namespace: default", format!("namespace: {}", ns.name)),
        ("  containers:", format!("  nodeSelector: {{kubernetes.io/hostname: {}}}\n  containers:", ns.node)),
    ];
    let example = std::fs::read_to_string(format!("examples/storage/{name}.yaml")).unwrap();
    let all = common.iter().map(|(old, new)| (*old, new.as_str())).chain(replacements.iter().copied());
    let example = all.fold(example, |example, (old, new)| example.replace(old, new));
    sh(&format!("printf %s {} | kubectl -n {} apply -f -", quoted(&example), ns.name));
}

fn assert_example_works(ns: &Space, name: &str, replacements: &[(&str, &str)]) {
    apply_example(ns, name, replacements);
    ns.ended(name);
    assert_eq!(ns.logs(name, "").trim(), "hello");
}

/// What a script prints in the root that has Ceph and tgt.
#[track_caller]
fn beside_guest(script: &str) -> String {
    let output = guest::tool(script).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim().into()
}

/// Runs a server in that root until the tests end.
fn serve_beside_guest(log: &str, script: &str) {
    let mut server =
        guest::tool(script).stdin(Stdio::piped()).stdout(log_file(log)).stderr(log_file(log)).spawn().unwrap();
    let input = server.stdin.take();
    std::thread::spawn(move || (server.wait(), input));
}

#[test]
fn other_kinds_are_named() {
    let ns = Space::new();
    ns.pod("inline", &mounting("cephfs: {monitors: [10.0.0.1]}", IDLE, ""));
    claim(&ns, "glusterfs: {endpoints: e, path: p}");
    ns.pod("claimed", &mounting(CLAIM, IDLE, ""));
    ns.event("FailedMount", "does not support cephfs volumes");
    ns.event("FailedMount", "does not support glusterfs volumes");
}

#[test]
fn text_that_would_leave_its_place_is_refused() {
    let ns = Space::new();
    let cases = [
        ("rbd: {monitors: [127.0.0.1], image: ../../x}", "rbd.image \"../../x\" must not contain '/'"),
        ("iscsi: {targetPortal: 127.0.0.1, iqn: 'iqn.2025-01.a.b:/../x', lun: 0}", "iscsi.iqn"),
        ("iscsi: {targetPortal: '-p', iqn: 'iqn.2025-01.a.b:x', lun: 0}", "iscsi portal \"-p:3260\""),
        ("nfs: {server: '-o', path: /}", "nfs.server \"-o\""),
        ("flexVolume: {driver: ../sh}", "flexVolume.driver \"../sh\""),
    ];
    for (index, (volume, _)) in cases.iter().enumerate() {
        ns.pod(&format!("p{index}"), &mounting(volume, IDLE, ""));
    }
    cases.iter().for_each(|(_, message)| drop(ns.event("FailedMount", message)));
}
