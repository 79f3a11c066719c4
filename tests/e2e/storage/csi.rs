//! CSI volumes, against a small driver in this process.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use super::csi_driver::Driver;
use super::*;

const INVALID_ARGUMENT: u32 = 3;
const PERMISSION_DENIED: u32 = 7;
const UNAVAILABLE: u32 = 14;

fn describe(driver: &Driver, spec: &str) {
    api::create("/apis/storage.k8s.io/v1/csidrivers", &json!({"metadata": {"name": driver.name}, "spec": yaml(spec)}));
}

fn source(driver: &Driver, more: &str) -> String {
    format!("csi: {{driver: {}, volumeHandle: h, {more}}}", driver.name)
}

/// Does the attacher's part.
fn attach(driver: &Driver) {
    answer_attachment(driver, "status: {attached: true, attachmentMetadata: {slot: '4'}}");
}

fn answer_attachment(driver: &Driver, status: &str) {
    let path = "/apis/storage.k8s.io/v1/volumeattachments";
    let is_own = |attachment: &&Value| attachment["spec"]["attacher"] == driver.name;
    let attachment = wait_for("the VolumeAttachment", || items(&api::get(path)["items"]).iter().find(is_own).cloned());
    let status = yaml(status);
    api::patch(&format!("{path}/{}/status", text(&attachment["metadata"]["name"])), &status);
}

fn assert_nothing_is_left(ns: &Space, driver: &Driver) {
    until("the release", || in_use(ns, &driver.name).is_empty() && !is_mounted(&driver.home));
    let staged = format!(
        "ls -A /var/lib/kubelet/plugins/kubernetes.io/csi/{} 2>/dev/null; grep -rls {0} {RECORDS}",
        driver.name
    );
    until("the files to go", || attempt(&format!("set +e; {staged}"), b"").stdout.is_empty());
}

#[test]
fn a_driver_registers_serves_the_example_and_goes() {
    let ns = Space::new();
    let driver = Driver::start(&ns);
    let zone = format!("{}/zone", driver.name);
    assert_eq!(
        driver.entry(),
        json!({"name": driver.name, "nodeID": "own-id", "topologyKeys": [zone], "allocatable": {"count": 9}})
    );
    let ids = || text(&api::node()["metadata"]["annotations"]["csi.volume.kubernetes.io/nodeid"]).to_owned();
    assert_eq!(api::node()["metadata"]["labels"][zone], "north");
    assert!(ids().contains(&format!("\"{}\":\"own-id\"", driver.name)));
    assert_example_works(&ns, "csi", &[("disks.example.com", &driver.name)]);
    assert_eq!(driver.calls("NotifyRegistrationStatus")[0].text(&[1]), "1");
    assert_nothing_is_left(&ns, &driver);
    sh(&format!("rm {}", driver.socket()));
    until("its removal", || driver.entry().is_null() && !ids().contains(&driver.name));
}

#[test]
fn an_old_cloud_volume_is_served_by_its_driver_through_a_claim_or_inline() {
    let ns = Space::new();
    claim(&ns, "awsElasticBlockStore: {volumeID: 'aws://eu-west-1a/vol-1', fsType: xfs}");
    for (name, volume, handle, fs_type) in
        [("ebs.csi.aws.com", CLAIM, "vol-1", "xfs"), ("cinder.csi.openstack.org", "cinder: {volumeID: abc}", "abc", "")]
    {
        let driver = Driver::named(name.into());
        ns.pod(handle, &mounting(volume, &format!("echo hello >/v/file; {IDLE}"), ""));
        attach(&driver);
        ns.ready(handle);
        until("the file on the volume", || {
            attempt(&format!("cat {}/{handle}/file", driver.home), b"").stdout == b"hello\n"
        });
        assert_eq!(driver.calls("NodeStageVolume")[0].text(&[4, 2, 1]), fs_type);
        ns.remove(handle);
        assert_nothing_is_left(&ns, &driver);
        sh(&format!("rm {}", driver.socket()));
    }
}

#[test]
fn a_drivers_limit_of_volumes_is_followed_and_fails_a_pod_that_runs_into_it() {
    let ns = Space::alone();
    agent::restart("featureGates: {MutableCSINodeAllocatableCount: true}", "");
    let driver = Driver::start(&ns);
    describe(&driver, "nodeAllocatableUpdatePeriodSeconds: 10");
    *driver.max_volumes.lock().unwrap() = 4;
    until("the new limit", || driver.entry()["allocatable"]["count"] == 4);

    claim(&ns, &source(&driver, ""));
    ns.pod("p", &mounting(CLAIM, IDLE, ""));
    answer_attachment(&driver, "status: {attached: false, attachError: {message: full, errorCode: 8}}");
    assert_eq!(ns.ended("p")["status"]["reason"], "VolumeAttachmentLimitExceeded");
}

#[test]
fn a_volume_is_attached_staged_once_and_expanded() {
    let ns = Space::new();
    let driver = Driver::start(&ns);
    ns.create("secrets", "s", "stringData: {token: hush}");
    let secret = format!("{{name: s, namespace: {}}}", ns.name);
    let more = format!(
        "fsType: ext4, volumeAttributes: {{a: b}}, nodeStageSecretRef: {secret}, nodeExpandSecretRef: {secret}"
    );
    claim(&ns, &format!("{}, mountOptions: [noatime]", source(&driver, &more)));
    ns.pod("p", &mounting(CLAIM, &format!("echo kept >/v/f; {IDLE}"), "spec: {securityContext: {fsGroup: 5}}"));
    until("the claim on the Node", || in_use(&ns, &driver.name) == [format!("kubernetes.io/csi/{}^h", driver.name)]);
    stays("the wait for the attachment", 1, || driver.calls("NodeStageVolume").is_empty());
    attach(&driver);
    ns.ready("p");
    assert_eq!(ns.output("second", &mounting(CLAIM, "cat /v/f; stat -c %g /v", "")), "kept\n5");
    let [stage] = &driver.calls("NodeStageVolume")[..] else { panic!("it was not staged once") };
    assert_eq!(
        [2, 5, 6].map(|field| stage.map(field)),
        [json!({"slot": "4"}), json!({"token": "hush"}), json!({"a": "b"})]
    );
    assert_eq!([[4, 2, 1], [4, 2, 2], [4, 3, 1]].map(|path| stage.text(&path)), ["ext4", "noatime", "7"]);
    assert_eq!(driver.calls("NodePublishVolume")[0].text(&[3]), stage.text(&[3]));

    expand(&ns, "p", &ns.name, "c");
    let expansion = &driver.calls("NodeExpandVolume")[0];
    assert_eq!((expansion.text(&[3, 1]), expansion.map(6)), ("67108864".into(), json!({"token": "hush"})));
    let metrics = api::from_node("/metrics");
    for name in
        ["csi_operations_seconds_count", "storage_operation_duration_seconds_count", "volume_manager_total_volumes"]
    {
        assert!(text(&metrics).lines().any(|line| line.starts_with(name) && line.contains(&driver.name)), "{name}");
    }
    ns.remove("p");
    assert_nothing_is_left(&ns, &driver);
}

#[test]
fn an_expansion_that_keeps_failing_is_given_up_once_the_claim_asks_for_another_size() {
    let ns = Space::new();
    let driver = Driver::start(&ns);
    describe(&driver, "attachRequired: false");
    driver.inject(|method| if method == "NodeExpandVolume" { PERMISSION_DENIED } else { 0 });
    claim(&ns, &source(&driver, ""));
    ns.run("p", &mounting(CLAIM, IDLE, ""));
    // The claim requests 32Mi.
    for (size, outcome) in [("32Mi", "NodeResizeInProgress"), ("64Mi", "NodeResizeInfeasible")] {
        let pending = format!(
            "status: {{capacity: {{storage: 16Mi}}, allocatedResources: {{storage: {size}}}, conditions: null, \
             allocatedResourceStatuses: {{storage: NodeResizePending}}}}"
        );
        ns.patch("persistentvolumeclaims", "c/status", &pending);
        ns.patch("pods", "p", &format!("metadata: {{annotations: {{sync: {size}}}}}"));
        let failed = wait_for("the failure", || {
            Some(ns.get("persistentvolumeclaims", "c")).filter(|claim| holds(claim, "NodeResizeError"))
        });
        assert_eq!(failed["status"]["allocatedResourceStatuses"]["storage"], outcome);
    }
}

#[test]
fn an_inline_volume_gets_pod_info_and_tokens_again_and_again() {
    let ns = Space::new();
    let driver = Driver::start(&ns);
    ns.pod("p", &mounting(&format!("csi: {{driver: {}}}", driver.name), &format!("echo kept >/v/f; {IDLE}"), ""));
    ns.event("FailedMount", "Ephemeral among its volumeLifecycleModes");
    describe(
        &driver,
        "{volumeLifecycleModes: [Ephemeral], podInfoOnMount: true, requiresRepublish: true, tokenRequests: [{audience: vault}]}",
    );
    let uid = ns.ready("p")["metadata"]["uid"].take();
    let publish = &driver.calls("NodePublishVolume")[0];
    assert_eq!(publish.text(&[1]), sh(&format!("printf csi-; printf {}v | sha256sum | cut -c-64", text(&uid))));
    let told = |key: &str| publish.map(8)[format!("csi.storage.k8s.io/{key}")].clone();
    assert_eq!(["pod.name", "pod.uid", "ephemeral"].map(told), [json!("p"), uid, json!("true")]);
    let token = text(&told("serviceAccount.tokens")).parse::<Value>().unwrap()["vault"]["token"].take();
    let review = json!({"spec": {"token": token, "audiences": ["vault"]}});
    assert_eq!(api::create("/apis/authentication.k8s.io/v1/tokenreviews", &review)["status"]["authenticated"], true);

    driver.inject(|method| if method == "NodePublishVolume" { INVALID_ARGUMENT } else { 0 });
    ns.patch("pods", "p", "metadata: {annotations: {sync: now}}");
    ns.event("FailedMount", "NodePublishVolume");
    assert_eq!(sh(&format!("cd {}; cat f; ls ..", publish.text(&[4]))), "kept\nmount\nvol_data.json");
    ns.remove("p");
    assert!(driver.calls("NodeStageVolume").is_empty() && !is_mounted(&driver.home));
}

#[test]
fn a_raw_device_is_published() {
    let ns = Space::new();
    let driver = Driver::start(&ns);
    describe(&driver, "attachRequired: false");
    let device = sh(&format!(
        "cd {}; printf raw >disk; truncate -s 1M disk; ln -s $(losetup --find --show disk) h; readlink h",
        driver.home
    ));
    let _detach = Afterwards(format!("losetup --detach {device}"));
    claim(&ns, &format!("{}, volumeMode: Block", source(&driver, "")));
    assert_eq!(ns.output("p", &mounting(CLAIM, "head -c 3 /dev/v", AS_DEVICE)), "raw");
    assert_nothing_is_left(&ns, &driver);
    assert_eq!(driver.calls("NodeUnstageVolume").len(), 1);
    assert_eq!(sh(&format!("find /var/lib/kubelet/plugins/kubernetes.io/csi/volumeDevices -name {}", ns.name)), "");
}

#[test]
fn a_volume_that_awaits_its_attachment_is_released_when_the_driver_says_that_it_needs_none() {
    let ns = Space::alone();
    agent::restart("syncFrequency: 1h", "");
    let driver = Driver::start(&ns);
    claim(&ns, &source(&driver, ""));
    ns.pod("p", &mounting(CLAIM, IDLE, ""));
    until("the claim", || in_use(&ns, &driver.name).len() == 1);
    describe(&driver, "attachRequired: false");
    ns.ready("p");
    until("the release", || in_use(&ns, &driver.name).is_empty());
    ns.remove("p");
    assert_nothing_is_left(&ns, &driver);
}

#[test]
fn an_uncertain_stage_is_undone() {
    let ns = Space::new();
    let driver = Driver::start(&ns);
    describe(&driver, "attachRequired: false");
    driver.inject(|method| if method == "NodeStageVolume" { UNAVAILABLE } else { 0 });
    claim(&ns, &source(&driver, ""));
    ns.pod("p", &mounting(CLAIM, IDLE, ""));
    ns.event("FailedMount", "Unavailable");
    assert!(is_mounted(&driver.name) && driver.calls("NodeUnstageVolume").is_empty());
    ns.remove("p");
    assert_nothing_is_left(&ns, &driver);
}

#[test]
fn a_crash_in_any_call_loses_no_claim_even_with_damaged_records() {
    let ns = Space::alone();
    let driver = Driver::start(&ns);
    let seen = Arc::new(Mutex::new(BTreeSet::new()));
    let unclaimed = Arc::new(Mutex::new(Vec::new()));
    let crashes = seen.clone();
    let mistakes = unclaimed.clone();
    let name = driver.name.clone();
    driver.inject(move |method| {
        if method.ends_with("Volume") && !api::node()["status"]["volumesInUse"].to_string().contains(&name) {
            mistakes.lock().unwrap().push(method.to_owned());
        }
        if method.ends_with("Volume") && crashes.lock().unwrap().insert(method.to_owned()) {
            agent::send(agent::Signal::KILL);
        }
        0
    });
    claim(&ns, &source(&driver, ""));
    ns.pod("p", &mounting(CLAIM, IDLE, ""));
    attach(&driver);
    let uid = ns.ready("p")["metadata"]["uid"].take();
    ns.exec("p", "echo kept >/v/f");

    agent::stop(agent::Signal::KILL);
    let data =
        format!("/var/lib/kubelet/{{pods/{}/volumes/*csi,plugins/*/csi/{}}}/*/vol_data.json", text(&uid), driver.name);
    sh(&format!("truncate -s 9 {RECORDS}/*.json {data}"));
    api::call("DELETE", &ns.path("pods", "p"), &json!({"gracePeriodSeconds": 0}));
    agent::start("", "");
    assert_nothing_is_left(&ns, &driver);
    until("the pod's directory to go", || !std::fs::exists(format!("/var/lib/kubelet/pods/{}", text(&uid))).unwrap());
    assert_eq!((seen.lock().unwrap().len(), unclaimed.lock().unwrap().clone()), (4, vec![]));
    assert_eq!(sh(&format!("cat {}/h/f", driver.home)), "kept");
}

#[test]
fn a_volume_stays_mounted_through_a_takeover_and_the_kubelet_releases_ours() {
    let ns = Space::alone();
    crate::takeover::switch_to_kubelet("");
    let driver = Driver::start(&ns);
    claim(&ns, &source(&driver, ""));
    ns.pod("old", &mounting(CLAIM, &format!("echo kept >/v/f; {IDLE}"), ""));
    attach(&driver);
    let before = ns.ready("old");

    agent::restart("", "");
    ns.run("new", &mounting(CLAIM, IDLE, ""));
    assert_eq!((main_status(&ns.ready("old")), in_use(&ns, &driver.name).len()), (main_status(&before), 1));
    assert!(driver.calls("NodeUnpublishVolume").is_empty());
    ns.remove("old");

    crate::takeover::switch_to_kubelet("");
    until("the kubelet's API", || {
        attempt(&format!("kubectl -n {} exec new -- grep kept /v/f", ns.name), b"").status.success()
    });
    assert!(driver.calls("NodeUnstageVolume").is_empty());
    ns.remove("new");
    until("the kubelet's release", || !is_mounted(&driver.home));
    // keelet finds its record of a volume that has gone.
    agent::restart("", "");
    assert_nothing_is_left(&ns, &driver);
}

#[test]
fn a_volume_is_released_only_after_its_other_mounts_and_a_successful_unstage() {
    let ns = Space::new();
    let driver = Driver::start(&ns);
    describe(&driver, "attachRequired: true");
    let disk = format!("{}/h", driver.home);
    let backup = sh("mktemp -d");
    sh(&format!("mkdir {disk}; mount -t tmpfs disk {disk}"));
    claim(&ns, &source(&driver, ""));
    ns.pod("p", &mounting(CLAIM, IDLE, ""));
    attach(&driver);
    ns.ready("p");
    let staged = driver.calls("NodeStageVolume")[0].text(&[3]);
    sh(&format!("mount --bind {staged} {backup}; umount {disk}"));
    ns.remove("p");
    stays("the claim", 4, || driver.calls("NodeUnstageVolume").is_empty() && in_use(&ns, &driver.name).len() == 1);

    let mut has_failed = false;
    driver.inject(move |method| {
        let fails = method == "NodeUnstageVolume" && !std::mem::replace(&mut has_failed, true);
        if fails { std::fs::remove_dir(&staged).map_or(0, |()| UNAVAILABLE) } else { 0 }
    });
    sh(&format!("umount {backup}"));
    assert_nothing_is_left(&ns, &driver);
    assert_eq!(driver.calls("NodeUnstageVolume").len(), 2);
}

#[test]
fn an_attachment_that_fails_and_a_volume_that_will_not_go_are_explained() {
    let ns = Space::new();
    let driver = Driver::start(&ns);
    describe(&driver, "attachRequired: true");
    claim(&ns, &source(&driver, ""));
    ns.pod("p", &mounting(CLAIM, IDLE, ""));
    answer_attachment(&driver, "status: {attached: false, attachError: {message: no such disk}}");
    until("the attacher's error", || explain(&format!("{}/p", ns.name)).contains("has failed: no such disk"));
    attach(&driver);
    ns.ready("p");

    driver.inject(|method| if method == "NodeUnstageVolume" { UNAVAILABLE } else { 0 });
    ns.remove("p");
    let is_reported = || {
        let report: Value = explain("-o json").parse().unwrap();
        let is_own = |problem: &Value| {
            problem["reason"] == "VolumeNotReleased" && text(&problem["subject"]).contains(&driver.name)
        };
        items(&report["problemDetails"]).iter().any(is_own)
    };
    until("the problem", is_reported);
    until("the Node's event", || find_event("default", "FailedVolumeRelease", "UnmountDevice failed").is_some());
    driver.inject(|_| 0);
    assert_nothing_is_left(&ns, &driver);
    assert!(!is_reported());
}
