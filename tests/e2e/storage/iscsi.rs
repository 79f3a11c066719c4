//! iSCSI, against tgt on two ports. Discovery and sessions both need CHAP.

use std::sync::Once;

use super::*;
use crate::harness::guest::HOST_IP;

const CHAP: &str = "
    type: kubernetes.io/iscsi-chap
    stringData:
      discovery.sendtargets.auth.username: finder
      discovery.sendtargets.auth.password: finder-password
      node.session.auth.username: user
      node.session.auth.password: \"user-password\\n\"";

/// Has the blank LUNs 1 and 2.
struct Target {
    id: u32,
    iqn: String,
}

impl Target {
    fn new(id: u32) -> Self {
        static STARTED: Once = Once::new();
        STARTED.call_once(|| {
            serve_beside_guest("tgtd", &format!("exec tgtd -f --iscsi portal={HOST_IP}:3260,portal={HOST_IP}:3261"));
            until("tgtd", || guest::tool("tgtadm -m system -o show").output().unwrap().status.success());
            beside_guest(
                "for name in finder user; do tgtadm -L iscsi -m account -o new -u $name -p $name-password; done
                 tgtadm -L iscsi -m account -o bind -u finder",
            );
        });
        // Another test may have restarted the guest since the last target was made.
        guest::write("/etc/multipath.conf", "defaults {\n find_multipaths yes\n}\n");
        guest::run(
            "sed -i 's/^node.startup.*/node.startup = automatic/' /etc/iscsi/iscsid.conf
             modprobe -a dm_multipath dm_service_time; systemctl start multipathd",
        );
        let iqn = format!("iqn.2025-01.com.example:target{id}");
        beside_guest(&format!(
            "tgtadm -L iscsi -m target -o new -t {id} -T {iqn}
             for lun in 1 2; do
               truncate -s 32M /run/disk{id}-$lun; tgtadm -L iscsi -m logicalunit -o new -t {id} -l $lun -b /run/disk{id}-$lun
             done
             tgtadm -L iscsi -m account -o bind -t {id} -u user; tgtadm -L iscsi -m target -o bind -t {id} -I ALL"
        ));
        Self { id, iqn }
    }

    /// An inline volume. `more` has further fields.
    fn lun(&self, lun: u32, more: &str) -> String {
        let chap = "chapAuthDiscovery: true, chapAuthSession: true, secretRef: {name: chap}";
        let source = yaml(&format!("{{targetPortal: {HOST_IP}, iqn: '{}', lun: {lun}, {chap}}}", self.iqn));
        format!("iscsi: {}", merged(source, yaml(&format!("{{{more}}}"))))
    }

    /// The initiator of each session, as the target sees it.
    fn initiators(&self) -> Vec<String> {
        let shown = beside_guest(&format!("tgtadm -L iscsi -m conn -o show -t {}", self.id));
        shown.lines().filter_map(|line| line.trim().strip_prefix("Initiator: ")).map(Into::into).collect()
    }

    fn records(&self) -> String {
        guest::run(&format!("iscsiadm -m node -T {} -o show 2>/dev/null || true", self.iqn))
    }

    fn assert_nothing_is_left(&self, ns: &Space) {
        until("the release", || in_use(ns, &self.iqn).is_empty());
        assert_eq!((self.initiators(), self.records()), (vec![], String::new()));
        assert!(!guest::run("find /var/lib/kubelet/plugins -maxdepth 5").contains(&self.iqn));
    }
}

#[test]
fn the_example_uses_both_portals_and_luns_share_their_sessions() {
    let ns = Space::in_guest();
    let target = Target::new(1);
    let second_portal = format!("{HOST_IP}:3261");
    let replacements =
        [("192.0.2.1", HOST_IP), ("192.0.2.2:3260", &second_portal), ("iqn.2025-01.com.example:disks", &target.iqn)];
    assert_example_works(&ns, "iscsi", &replacements);
    target.assert_nothing_is_left(&ns);

    let both = format!("portals: ['{second_portal}'], initiatorName: 'iqn.2025-01.com.example:own'");
    ns.run("one", &mounting(&target.lun(1, &both), IDLE, ""));
    ns.run("two", &mounting(&target.lun(2, &both), IDLE, ON_GUEST));
    assert!(ns.exec("one", "cat /v/log; grep ' /v ' /proc/mounts").starts_with("hello\n/dev/"));
    assert!(guest::run("dmsetup table --target multipath").contains("multipath"));
    assert_eq!(target.initiators(), ["iqn.2025-01.com.example:own"; 2]);
    assert_eq!(target.records().matches("node.startup = manual").count(), 2);

    ns.remove("one");
    until("one LUN's release", || in_use(&ns, &target.iqn).len() == 1);
    ns.exec("two", "echo still | dd of=/v/f conv=fsync");
    assert_eq!(target.initiators().len(), 2);
    ns.remove("two");
    target.assert_nothing_is_left(&ns);
}

#[test]
fn the_hosts_own_session_stays() {
    let ns = Space::in_guest();
    let target = Target::new(3);
    ns.create("secrets", "chap", CHAP);
    let node = format!("iscsiadm -m node -T {} -p {HOST_IP}:3260,1", target.iqn);
    let auth = "-n node.session.auth";
    guest::run(&format!(
        "{node} -o new; {node} -o update {auth}.authmethod -v CHAP {auth}.username -v user {auth}.password -v user-password
         {node} --login"
    ));
    let before = target.records();
    assert_eq!(ns.output("p", &mounting(&target.lun(1, ""), "ls /v", "")), "lost+found");
    until("the release", || in_use(&ns, &target.iqn).is_empty());
    assert_eq!((target.records(), target.initiators().len()), (before, 1));
    assert_eq!(guest::run(&format!("ls /dev/disk/by-path | grep -c {}", target.iqn)), "1", "the LUN has left a disk");
}

#[test]
fn failures_name_their_cause_and_leave_nothing() {
    let ns = Space::in_guest();
    let target = Target::new(4);
    ns.create("secrets", "chap", CHAP);
    ns.create("secrets", "wrong", &CHAP.replace("user-password", "not-the-password"));
    let cases = [
        (
            target.lun(1, &format!("targetPortal: '{HOST_IP}:3261', secretRef: {{name: wrong}}")),
            "authorization failure",
        ),
        (target.lun(2, &format!("targetPortal: '{HOST_IP}:3263'")), "discovery failed"),
        (target.lun(7, ""), "has no LUN 7"),
    ];
    for (index, (volume, _)) in cases.iter().enumerate() {
        ns.pod(&format!("p{index}"), &mounting(volume, IDLE, ON_GUEST));
    }
    for (index, (_, cause)) in cases.iter().enumerate() {
        assert!(!text(&ns.event("FailedMount", cause)["message"]).contains("-password"));
        ns.remove(&format!("p{index}"));
    }
    target.assert_nothing_is_left(&ns);
}

#[test]
fn a_volume_that_starts_on_one_portal_gets_the_other_and_shows_no_password() {
    let ns = Space::alone_in_guest();
    let target = Target::new(5);
    ns.create("secrets", "chap", CHAP);
    guest::write(
        "/usr/local/sbin/iscsiadm",
        "#!/bin/sh\necho \"$@\" >>/run/iscsiadm.log; exec /usr/sbin/iscsiadm \"$@\"\n",
    );
    guest::run("chmod +x /usr/local/sbin/iscsiadm");
    let late = format!("{HOST_IP}:3262");
    ns.run("p", &mounting(&target.lun(1, &format!("portals: ['{late}']")), IDLE, ""));
    ns.event("DegradedVolume", &late);
    let paths = || guest::run("dmsetup status --target multipath").matches(" A 0").count();
    // The device's name in the mount table depends on whether udev had made its link yet, and its number does not.
    let number = ns.exec("p", "grep ' /v ' /proc/self/mountinfo | cut -d' ' -f3");
    let uuid = guest::run(&format!("cat /sys/dev/block/{number}/dm/uuid"));
    assert!(uuid.starts_with("mpath-"), "{uuid}");
    assert_eq!(target.initiators().len(), 1);
    let before = paths();

    beside_guest(&format!("tgtadm -L iscsi -m portal -o new --param portal={late}"));
    until("the second path", || paths() > before && target.initiators().len() == 2);
    ns.exec("p", "echo still | dd of=/v/f conv=fsync");
    ns.remove("p");
    target.assert_nothing_is_left(&ns);
    beside_guest(&format!("tgtadm -L iscsi -m portal -o delete --param portal={late}"));
    let arguments = guest::run("rm /usr/local/sbin/iscsiadm; cat /run/iscsiadm.log");
    assert!(arguments.contains("--login") && !arguments.contains("-password"), "{arguments}");
}

#[test]
fn a_lun_is_released_though_its_partitions_are_mapped() {
    let ns = Space::alone_in_guest();
    let target = Target::new(6);
    ns.create("secrets", "chap", CHAP);
    let lun = target.lun(1, &format!("portals: ['{HOST_IP}:3261'], secretRef: {{name: chap, namespace: {}}}", ns.name));
    claim(&ns, &format!("{lun}, volumeMode: Block"));
    ns.run("p", &mounting(CLAIM, IDLE, AS_DEVICE));
    // One entry in a DOS partition table, from sector 2048 on.
    let table = r"\0\0\0\0\203\0\0\0\0\10\0\0\0\10\0\0";
    ns.exec(
        "p",
        &format!(
            "{{ printf '{table}'; head -c 48 /dev/zero; printf '\\125\\252'; }} | dd of=/dev/v bs=1 seek=446 conv=fsync"
        ),
    );
    guest::run("kpartx -as /dev/mapper/$(dmsetup ls --target multipath | cut -f1); dmsetup table | grep linear");
    ns.remove("p");
    target.assert_nothing_is_left(&ns);
    assert_eq!(guest::run("dmsetup ls"), "No devices found");
}
