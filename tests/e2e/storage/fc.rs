//! Fibre Channel volumes. The guest has no such adapter, so the kernel's `scsi_debug` plays one LUN with two paths, and a
//! rule makes udev link them as it would a fabric's. The disks, their deletion, the scan and multipathd are real.

use super::*;

const WWN: &str = "500a0982991b8dc5";
const PATHS: &str = "grep -l scsi_debug /sys/block/*/device/model 2>/dev/null | wc -l";

#[test]
fn a_lun_is_found_by_its_port_or_its_id_over_multipath_and_its_disks_go_with_the_pod() {
    let ns = Space::alone_in_guest();
    let link = format!("disk/by-path/pci-%k-fc-0x{WWN}-lun-0");
    guest::write(
        "/run/udev/rules.d/70-fc.rules",
        &format!("ENV{{DEVTYPE}}==\"disk\", ATTRS{{model}}==\"scsi_debug*\", SYMLINK+=\"{link}\"\n"),
    );
    guest::write("/etc/multipath.conf", "defaults {\n find_multipaths yes\n}\n");
    let wwid = guest::run(
        "udevadm control --reload; modprobe -a dm_multipath dm_service_time; systemctl start multipathd
         modprobe scsi_debug add_host=2 vpd_use_hostno=0 dev_size_mb=32; udevadm settle
         disk=$(grep -l scsi_debug /sys/block/*/device/model | head -1 | cut -d/ -f4); /lib/udev/scsi_id -g /dev/$disk",
    );
    let released = || until("the release", || in_use(&ns, "kubernetes.io/fc").is_empty() && guest::run(PATHS) == "0");

    let by_port = format!("fc: {{targetWWNs: ['{WWN}'], lun: 0}}");
    ns.run("writer", &mounting(&by_port, IDLE, ""));
    assert!(ns.exec("writer", "echo hello >/v/file; grep ' /v ' /proc/mounts").starts_with("/dev/"));
    assert_eq!(
        guest::run("lsblk -no TYPE $(findmnt -no SOURCE /var/lib/kubelet/plugins/kubernetes.io/fc/*-lun-0)"),
        "mpath"
    );
    assert_eq!(in_use(&ns, "kubernetes.io/fc"), [format!("kubernetes.io/fc/[{WWN}]:0")]);
    ns.remove("writer");
    released();

    // Until multipathd has taken the LUN, udev's link for the id shows only one of its two paths.
    guest::run("systemctl stop multipathd");
    claim(&ns, &format!("fc: {{wwids: ['{wwid}']}}, volumeMode: Block"));
    let reader = yaml(&mounting(CLAIM, "grep -aom1 hello /dev/v", AS_DEVICE));
    ns.pod("reader", &merged(reader, yaml("spec: {restartPolicy: Never}")).to_string());
    ns.event("FailedMount", "several paths needs a multipath device");
    guest::run("systemctl start multipathd");
    ns.ended("reader");
    assert_eq!(ns.logs("reader", "").trim(), "hello");
    released();
    assert_eq!(guest::run("dmsetup ls"), "No devices found");
}
