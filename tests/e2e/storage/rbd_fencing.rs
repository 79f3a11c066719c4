//! One writer for each RBD image. A network namespace in the guest stands for another node, with a client of its own.

use super::rbd::{Image, KEY, RBD, ceph};
use super::*;
use crate::harness::guest::HOST_IP;

const RADOS: &str = "rados -c /run/ceph.conf -p kube";
const FAR_IP: &str = "10.97.0.3";

/// A mapping on the other node, with a file system and its first block written.
struct FarWriter {
    id: String,
    address: String,
}

impl FarWriter {
    fn new(ns: &Space) -> Self {
        let map = format!("rbd map kube/{} -m {HOST_IP} --key '{}' -o noudev,noshare 2>/dev/null", ns.name, *KEY);
        let device = guest::run(&format!(
            "modprobe -a rbd macvlan; ip netns add far; ip link add far0 link eth0 netns far type macvlan
             ip -n far addr add {FAR_IP}/24 dev far0; ip -n far link set far0 up
             device=$(nsenter --net=/run/netns/far {map}); mkfs.ext4 -q $device; echo $device"
        ));
        let id = device.trim_start_matches("/dev/rbd").to_owned();
        Self { address: guest::run(&format!("cat /sys/bus/rbd/devices/{id}/client_addr")), id }
    }

    /// Returns once Ceph has given up its watch.
    fn cut_off(&self, ns: &Space) {
        guest::run(
            "ip netns exec far nft 'table inet cut { chain out { type filter hook output priority 0; drop; }; }'",
        );
        until("the watch to lapse", || !beside_guest(&format!("{RBD} status {}", ns.name)).contains(FAR_IP));
    }

    /// Lets it reach Ceph again, and has it write zeros over the superblock.
    fn return_and_write(&self) -> Result<String, String> {
        guest::run("ip netns exec far nft delete table inet cut");
        guest::attempt(&format!("dd if=/dev/zero of=/dev/rbd{} bs=64k count=1 oflag=direct", self.id))
    }
}

impl Drop for FarWriter {
    fn drop(&mut self) {
        let unmap = format!("rbd unmap -o noudev,force /dev/rbd{}", self.id);
        drop(guest::attempt(&format!("set +e; ip netns exec far nft flush ruleset; {unmap}; ip netns del far")));
    }
}

fn header(ns: &Space) -> String {
    let info: Value = beside_guest(&format!("{RBD} info --format json {}", ns.name)).parse().unwrap();
    format!("rbd_header.{}", text(&info["id"]))
}

fn holders(ns: &Space) -> Vec<String> {
    let attributes = beside_guest(&format!("{RADOS} listxattr {}", header(ns)));
    attributes.lines().filter_map(|name| name.strip_prefix("keelet.holder.")).map(Into::into).collect()
}

/// Makes a Ceph user and a Secret, both called `name`. Returns the fields of a volume that uses them.
fn user(ns: &Space, name: &str, capabilities: &str) -> String {
    let key = ceph(&format!("auth get-or-create-key client.{name} {capabilities}"));
    ns.create("secrets", name, &format!("{{type: kubernetes.io/rbd, stringData: {{key: '{key}'}}}}"));
    format!("user: {name}, secretRef: {{name: {name}}}")
}

fn assert_writer_is_fenced(ns: &Space, image: &Image, far: FarWriter) {
    ns.exec("p", "echo kept >/v/f; sync");
    ns.event("FencedVolume", &far.address);
    let own = guest::run(&format!(
        "cat $(dirname $(grep -lx {} /sys/bus/rbd/devices/*/name) | grep -vx .*/{})/client_addr",
        ns.name, far.id
    ));
    assert_eq!(holders(ns), [own]);
    let refusal = far.return_and_write().unwrap_err();
    assert!(refusal.contains("error writing"), "{refusal}");
    drop(far);

    ns.remove("p");
    image.assert_nothing_is_left();
    assert_eq!(holders(ns), [""; 0]);
    assert_eq!(ns.output("reader", &mounting(&image.volume("readOnly: true"), "cat /v/f", "")), "kept");
    image.assert_nothing_is_left();
}

#[test]
fn a_writer_that_was_cut_off_is_known_by_its_lock_and_cannot_write_again() {
    let ns = Space::alone_in_guest();
    let image = Image::with_features(&ns, "layering,exclusive-lock");
    let far = FarWriter::new(&ns);
    far.cut_off(&ns);
    let usual = user(&ns, "usual", "mon 'profile rbd' osd 'profile rbd pool=kube'");
    ns.run("p", &mounting(&image.volume(&usual), IDLE, ""));
    assert_writer_is_fenced(&ns, &image, far);
}

#[test]
fn an_image_without_a_lock_waits_until_its_recorded_writer_is_blocklisted() {
    let ns = Space::alone_in_guest();
    let image = Image::with_features(&ns, "layering");
    let far = FarWriter::new(&ns);
    beside_guest(&format!("{RADOS} setxattr {} keelet.holder.{} '{{\"node\": \"far\"}}'", header(&ns), far.address));
    far.cut_off(&ns);
    let weak = user(&ns, "weak", "mon 'allow r' osd 'profile rbd pool=kube'");
    ns.pod("p", &mounting(&image.volume(&weak), IDLE, ""));
    ns.event("FailedMount", &format!("{} may still write", far.address));
    assert_eq!(image.mappings(), "0", "only the other node has it mapped");

    ceph("auth caps client.weak mon 'profile rbd' osd 'profile rbd pool=kube'");
    ns.ready("p");
    assert_writer_is_fenced(&ns, &image, far);
}

#[test]
fn a_held_image_grows_and_is_not_lent_to_a_key_that_only_reads() {
    let ns = Space::in_guest();
    let image = Image::with_features(&ns, "layering,exclusive-lock");
    claim(&ns, &image.volume(&format!("secretRef: {{name: ceph, namespace: {}}}", ns.name)));
    ns.run("p", &mounting(CLAIM, &format!("echo kept >/v/f; sync; {IDLE}"), ""));
    let blocks = || ns.exec("p", "stat -fc %b /v").parse::<u32>().unwrap();
    let before = blocks();
    beside_guest(&format!("{RBD} resize --no-progress --size 64M {}", ns.name));
    expand(&ns, "p", &ns.name, "c");
    assert!(blocks() > before * 3 / 2);

    let looker = user(&ns, "looker", "mon 'profile rbd' osd 'profile rbd-read-only pool=kube'");
    ns.pod("writer", &mounting(&image.volume(&looker), "echo lost >/v/f", ON_GUEST));
    ns.event("FailedMount", "the key of client.looker must be allowed to write");
    assert_eq!(ns.exec("p", "echo more >>/v/f; sync; cat /v/f"), "kept\nmore");
    ["writer", "p"].iter().for_each(|pod| ns.remove(pod));
    image.assert_nothing_is_left();
}
