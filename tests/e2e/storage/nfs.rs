//! NFS, against the guest's own kernel server.

use super::*;

const EXPORT: &str = "/run/exports";

#[test]
fn the_example_works_and_the_export_outlives_its_pods() {
    let ns = Space::in_guest();
    guest::run(&format!(
        "mkdir -p {EXPORT} /var/lib/nfs/v4recovery; touch /etc/exports /var/lib/nfs/{{etab,rmtab}}; mount -t tmpfs tmpfs {EXPORT}
         modprobe nfsd; mountpoint -q /proc/fs/nfsd || mount -t nfsd nfsd /proc/fs/nfsd
         exportfs -o rw,fsid=0,no_root_squash,no_subtree_check {0}:{EXPORT}
         systemd-run -q rpc.mountd --foreground -N 2 -N 3; rpc.nfsd -N 3 --grace-time 10 1",
        guest::IP
    ));
    assert_example_works(&ns, "nfs", &[("192.0.2.1", guest::IP), ("/exports/example", "/")]);

    let volume = |path: &str| format!("nfs: {{server: {}, path: {path}, readOnly: true}}", guest::IP);
    ns.pod("lost", &mounting(&volume("/absent"), IDLE, ""));
    let output = ns.output("reader", &mounting(&volume("/"), "cat /v/log; ! touch /v/log", ""));
    assert!(output.contains("hello") && output.contains("Read-only"), "{output}");
    ns.event("FailedMount", "/absent");
    ["nfs", "reader", "lost"].iter().for_each(|pod| ns.remove(pod));
    assert_eq!(guest::run(&format!("grep kubernetes.io~nfs /proc/mounts || cat {EXPORT}/log")), "hello");
}
