//! RBD, against a Ceph cluster of one monitor and one OSD that keeps its data in memory.

use std::sync::LazyLock;

use super::*;
use crate::harness::guest::HOST_IP;

const FSID: &str = "6b65656c-6574-4000-8000-000000000001";
pub const RBD: &str = "rbd -c /run/ceph.conf -p kube";
/// A key that is well-formed, and belongs to no user.
const WRONG_KEY: &str = "AQAAAAAAAAAAABAAAAAAAAAAAAAAAAAAAAAAAA==";

/// The administrator's key. Asking for it starts the cluster.
pub static KEY: LazyLock<String> = LazyLock::new(|| {
    let monitor = format!("[v2:{HOST_IP}:3300,v1:{HOST_IP}:6789]");
    let settings = format!(
        "[global]\nfsid={FSID}\nmon_host={monitor}\npublic_addr={HOST_IP}\nkeyring=/run/ceph.keyring\nrun_dir=/run\n\
         log_file=\nmon_cluster_log_file=\nmon_data=/run/mon\nmon_data_avail_crit=0\nosd_data=/run/osd\n\
         osd_objectstore=memstore\nosd_pool_default_size=1\nosd_crush_chooseleaf_type=0\n"
    );
    std::fs::write(format!("{}/ceph.conf", guest::work_dir()), settings).unwrap();
    beside_guest(&format!(
        "cd /run; ceph-authtool --create-keyring ceph.keyring
         for name in mon. osd.0 client.admin; do
           ceph-authtool ceph.keyring --gen-key --name $name --cap mon 'allow *' --cap osd 'allow *'
         done
         monmaptool --create --fsid {FSID} --addv a '{monitor}' monmap
         ceph-mon -c ceph.conf -i a --mkfs --monmap monmap --keyring ceph.keyring"
    ));
    serve_beside_guest("ceph-mon", "exec ceph-mon -c /run/ceph.conf -d -i a");
    beside_guest(&format!(
        "export CEPH_CONF=/run/ceph.conf; python=$(ls /usr/bin/python3.* | head -1); mkdir /run/osd
         $python /usr/bin/ceph osd create {FSID}; $python /usr/bin/ceph osd pool create kube 1
         ceph-osd -i 0 --mkfs --osd-uuid {FSID}"
    ));
    serve_beside_guest("ceph-osd", "exec ceph-osd -c /run/ceph.conf -d -i 0");
    beside_guest(&format!("{RBD} pool init; ceph-authtool --print-key /run/ceph.keyring"))
});

/// Runs `ceph` as the administrator.
pub fn ceph(arguments: &str) -> String {
    beside_guest(&format!("$(ls /usr/bin/python3.* | head -1) /usr/bin/ceph -c /run/ceph.conf {arguments}"))
}

/// Has the name of its namespace, whose Secret `ceph` opens it.
pub struct Image<'a>(&'a Space);

impl<'a> Image<'a> {
    fn blank(ns: &'a Space) -> Self {
        Self::with_features(ns, "layering")
    }

    pub fn with_features(ns: &'a Space, features: &str) -> Self {
        ns.create("secrets", "ceph", &format!("{{type: kubernetes.io/rbd, stringData: {{key: \"{}\\n\"}}}}", *KEY));
        beside_guest(&format!("{RBD} create {} --size 32M --image-feature {features}", ns.name));
        Self(ns)
    }

    /// An inline volume whose first monitor is dead. `more` has further fields.
    pub fn volume(&self, more: &str) -> String {
        let monitors = [6788, 6789].map(|port| format!("{HOST_IP}:{port}"));
        let source = json!({"monitors": monitors, "pool": "kube", "image": self.0.name, "secretRef": {"name": "ceph"}});
        format!("rbd: {}", merged(source, yaml(&format!("{{{more}}}"))))
    }

    /// For each mapping in the guest, 1 if it is read-only, else 0.
    pub fn mappings(&self) -> String {
        let listed = format!("grep -lx {} /sys/bus/rbd/devices/*/name 2>/dev/null | cut -d/ -f6", self.0.name);
        guest::run(&format!("for id in $({listed}); do cat /sys/block/rbd$id/ro; done"))
    }

    fn claims(&self) -> Vec<String> {
        let name = format!("kubernetes.io/rbd/kube:{}", self.0.name);
        in_use(self.0, &name).into_iter().filter(|found| *found == name).collect()
    }

    pub fn assert_nothing_is_left(&self) {
        until("the release", || self.claims().is_empty());
        let dirs = format!("find /var/lib/kubelet/plugins -maxdepth 4 -name '*-image-{}'", self.0.name);
        assert_eq!([self.mappings(), guest::run(&dirs)], ["", ""]);
    }
}

#[test]
fn the_example_keeps_its_data_and_a_reader_maps_read_only() {
    let ns = Space::in_guest();
    let image = Image::blank(&ns);
    ns.kubectl("delete secret ceph");
    let dead = format!("{HOST_IP}:6788");
    let live = format!("{HOST_IP}:6789");
    let name = format!("image: {}", ns.name);
    let replacements =
        [("CEPH_KEY", KEY.as_str()), ("192.0.2.1:6789", &dead), ("192.0.2.2:6789", &live), ("image: example", &name)];
    assert_example_works(&ns, "rbd", &replacements);
    image.assert_nothing_is_left();

    ns.run("reader", &mounting(&image.volume("readOnly: true"), IDLE, ""));
    assert_eq!([ns.exec("reader", "cat /v/log"), image.mappings()], ["hello", "1"]);
    ns.remove("reader");
    image.assert_nothing_is_left();
    assert!(guest::attempt(&format!("journalctl -u agent | grep -F '{}'", *KEY)).is_err(), "the key is in the log");
}

#[test]
fn an_image_is_claimed_once_across_a_crash_and_shared_only_with_a_valid_key() {
    let ns = Space::alone_in_guest();
    let image = Image::blank(&ns);
    let before = ns.run("p", &mounting(&image.volume(""), &format!("echo kept >/v/f; {IDLE}"), ""));
    guest::run(&format!("rm {RECORDS}/*.json"));
    guest::kill_agent();
    stays("the one claim", 5, || image.claims().len() == 1);

    ns.create("secrets", "wrong", &format!("{{type: kubernetes.io/rbd, stringData: {{key: '{WRONG_KEY}'}}}}"));
    ns.pod("stranger", &mounting(&image.volume("secretRef: {name: wrong}"), IDLE, ON_GUEST));
    assert!(!text(&ns.event("FailedMount", "check the key of client.admin")["message"]).contains(WRONG_KEY));
    assert_eq!(ns.output("sharer", &mounting(&image.volume(""), "cat /v/f", ON_GUEST)), "kept");
    assert_eq!(ns.get("pods", "stranger")["status"]["phase"], "Pending");
    assert_eq!((main_status(&ns.get("pods", "p")), image.mappings().as_str()), (main_status(&before), "0"));
    ["p", "stranger"].iter().for_each(|pod| ns.remove(pod));
    image.assert_nothing_is_left();
}

#[test]
fn a_watcher_a_missing_image_and_dead_monitors_are_named() {
    let ns = Space::in_guest();
    let image = Image::blank(&ns);
    let mut watcher = guest::tool(&format!("exec {RBD} watch {}", ns.name));
    let mut watcher = watcher.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    until("the watcher", || beside_guest(&format!("{RBD} status {}", ns.name)).contains(HOST_IP));
    let cases = [
        (image.volume(""), format!("is still being used by {HOST_IP}")),
        (image.volume("image: '-absent'"), "No such file".into()),
        (image.volume(&format!("image: far, monitors: ['{HOST_IP}:6788']")), "no monitor answers".into()),
    ];
    for (index, (volume, cause)) in cases.iter().enumerate() {
        ns.pod(&format!("p{index}"), &mounting(volume, IDLE, ""));
        ns.event("FailedMount", cause);
        assert_eq!(image.mappings(), "");
        ns.remove(&format!("p{index}"));
    }
    image.assert_nothing_is_left();
    drop(watcher.stdin.take());
    watcher.wait().unwrap();
}
