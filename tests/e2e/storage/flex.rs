//! FlexVolume drivers, and keelet in a container.

use super::*;

const DRIVERS: &str = "/usr/libexec/kubernetes/kubelet-plugins/volume/exec";
const PLAIN: &str = r#"init) echo '{"Status": "Success", "Capabilities": {"attach": false}}' ;;"#;
const BINDS: &str = "mount) mount --bind $home/data $2 && ok ;; unmount) [ ! -e $home/stuck ] && umount $2 && ok ;;";

/// A shell script named after a namespace, with a directory of its own as `$home`.
/// It notes the calls of keelet, but not those of the controller manager.
struct Driver {
    name: String,
    home: String,
}

impl Driver {
    fn new(ns: &Space) -> Self {
        Self { name: ns.name.clone(), home: sh("dir=$(mktemp -d); mkdir $dir/data; touch $dir/calls; echo $dir") }
    }

    /// `cases` are arms of a `case` on the call. All other calls are not supported.
    fn install(&self, cases: &str) {
        let Self { name, home } = self;
        let script = format!(
            "#!/bin/sh\nhome={home}; ! grep -q keelet /proc/$PPID/comm || printf '%s\\n' \"$*\" >>$home/calls
             ok() {{ echo \"{{\\\"status\\\": \\\"Success\\\"$1}}\"; }}
             case $1 in {cases} *) echo '{{\"status\": \"Not supported\"}}'; exit 1 ;; esac\n"
        );
        let dir = format!("{DRIVERS}/test~{name}");
        sh(&format!("printf %s {} | install -D /dev/stdin {dir}/.new; mv {dir}/.new {dir}/{name}", quoted(&script)));
    }

    fn volume(&self, more: &str) -> String {
        format!("flexVolume: {{driver: test/{}, {more}}}", self.name)
    }

    fn calls(&self) -> Vec<String> {
        sh(&format!("cut -d' ' -f1 {}/calls", self.home)).lines().map(Into::into).collect()
    }

    fn sh(&self, script: &str) -> String {
        sh(&format!("cd {}; {script}", self.home))
    }
}

#[test]
fn the_example_driver_works() {
    let ns = Space::new();
    sh(&format!("install -D examples/storage/flex-driver {DRIVERS}/example~bind/bind"));
    assert_example_works(&ns, "flex", &[]);
    ns.remove("flex");
    assert_eq!(sh("cat /var/lib/shares/hello/log"), "hello");
}

#[test]
fn a_driver_is_found_and_reloaded_and_its_rubbish_is_quoted() {
    let ns = Space::new();
    let driver = Driver::new(&ns);
    ns.create("secrets", "s", &format!("{{type: test/{}, stringData: {{key: hush}}}}", ns.name));
    let volume = driver.volume("fsType: xfs, options: {size: '-a b;c'}, secretRef: {name: s}");
    ns.pod("p", &mounting(&volume, IDLE, "spec: {securityContext: {fsGroup: 5}}"));
    ns.event("FailedMount", "is not installed");
    driver.install(&format!("{PLAIN} mount) echo rubbish \"$3\" ;;"));
    assert!(!text(&ns.event("FailedMount", "rubbish")["message"]).contains("aHVzaA=="));
    driver.install(&format!("{PLAIN} {BINDS}"));
    let uid = ns.ready("p")["metadata"]["uid"].take();
    let options: Value = driver.sh("tail -1 calls | cut -d' ' -f3-").parse().unwrap();
    let expected = json!({
        "size": "-a b;c", "kubernetes.io/fsType": "xfs", "kubernetes.io/readwrite": "rw", "kubernetes.io/pvOrVolumeName": "v",
        "kubernetes.io/pod.name": "p", "kubernetes.io/pod.namespace": ns.name, "kubernetes.io/pod.uid": uid,
        "kubernetes.io/serviceAccount.name": "default", "kubernetes.io/mounterArgs.FsGroup": "5",
        "kubernetes.io/secret/key": "aHVzaA==",
    });
    assert_eq!((options, driver.sh("stat -c %g data")), (expected, "5".into()));

    driver.sh("echo kept >data/f; touch stuck");
    api::delete(&ns.path("pods", "p"));
    ns.event("FailedKillPod", "unmount of FlexVolume driver");
    driver.sh("rm stuck");
    ns.gone("p");
    assert_eq!(driver.sh("cat data/f"), "kept");
    // Only now, because a file that is replaced just before a call is noticed at the next.
    assert_eq!(driver.calls().iter().filter(|call| *call == "init").count(), 2);
}

#[test]
fn a_call_that_hangs_holds_up_its_own_volume_only() {
    let ns = Space::new();
    let driver = Driver::new(&ns);
    let hangs = "mount) case $3 in *slow*) until [ -e $home/go ]; do sleep 0.1; done ;; esac; mount --bind $home/data $2 && ok ;;";
    driver.install(&format!("{PLAIN} {hangs}"));
    ns.pod("slow", &mounting(&driver.volume("options: {slow: 'yes'}"), IDLE, ""));
    until("the call", || driver.calls().contains(&"mount".into()));
    assert_eq!(ns.output("quick", &mounting(&driver.volume(""), "echo fine", "")), "fine");
    driver.sh("touch go");
    ns.ready("slow");
}

#[test]
fn a_node_attaches_by_itself_and_falls_back_to_its_own_mounts() {
    let ns = Space::alone();
    agent::restart("enableControllerAttachDetach: false", "");
    let driver = Driver::new(&ns);
    let device = driver.sh("truncate -s 32M disk; losetup --find --show disk");
    let _detach = Afterwards(format!("losetup --detach {device}"));
    let attaches = format!(r#"attach) ok ', "device": "{device}"' ;; isattached) ok ', "attached": true' ;;"#);
    driver.install(&format!("{attaches} init | detach | expandfs) ok ;;"));
    claim(&ns, &driver.volume(""));
    ns.run("p", &mounting(CLAIM, &format!("echo kept >/v/f; {IDLE}"), ""));
    let name = format!("test/{0}/{0}", ns.name);
    assert_eq!(in_use(&ns, &name), [&*name]);
    assert_eq!(driver.calls(), ["init", "attach", "getvolumename", "waitforattach", "mountdevice", "mount"]);

    driver.sh(": >calls");
    agent::send(agent::Signal::KILL);
    until("a look at the attachment", || driver.calls().contains(&"waitforattach".into()));
    expand(&ns, "p", &ns.name, "c");
    assert!(driver.sh("grep ^expandfs calls").ends_with(" 67108864 33554432"));
    ns.remove("p");
    until("the release", || in_use(&ns, &name).is_empty());
    let after =
        ["init", "isattached", "getvolumename", "waitforattach", "expandfs", "unmount", "unmountdevice", "detach"];
    assert_eq!(driver.calls(), after);
    assert_eq!(sh(&format!("debugfs -R 'cat /f' {device}")), "kept");
}

#[test]
fn in_a_container_drivers_and_mounts_work_on_the_host() {
    let ns = Space::alone();
    let driver = Driver::new(&ns);
    sh("printf '#!/bin/sh\\nexec mount \"$@\"' | install /dev/stdin /usr/libexec/host-only-mount");
    driver.install(&format!("{PLAIN} mount) /usr/libexec/host-only-mount --bind $home/data $2 && ok ;;"));
    driver.sh("echo flex >data/f; mkdir -p local/sub; echo local >local/sub/f");
    // Its mounts do not reach the host, and it sees neither the drivers, their tool nor the volumes' directories.
    let container = format!(
        "mount -t tmpfs root /mnt; cd /mnt; mkdir -p usr rootfs/proc; cp -P /bin /sbin /lib /lib64 .; touch keelet
         mount --bind -o ro /usr usr; mount --bind {KEELET} keelet; mount --bind /proc rootfs/proc
         for dir in dev etc proc run sys var/lib var/log; do mkdir -p $dir; mount --rbind /$dir $dir; done
         exec chroot . /keelet --containerized --config={} {}",
        agent::CONFIG,
        agent::IN_CLUSTER
    );
    agent::stop(agent::Signal::TERM);
    agent::launch("", &format!("unshare --mount --propagation slave sh -ec {}", quoted(&container)));
    agent::await_health();
    assert!(!std::fs::exists(format!("/proc/{}/root/usr/libexec/host-only-mount", agent::pid())).unwrap());
    claim(&ns, &format!("local: {{path: {}/local}}", driver.home));
    let pod = format!(
        "run: cat /flex/f /local/f /host/f /var/run/secrets/kubernetes.io/serviceaccount/namespace
volumeMounts: [{{name: a, mountPath: /flex}}, {{name: b, mountPath: /local, subPath: sub}}, {{name: c, mountPath: /host}}]
spec: {{volumes: [{{name: a, {}}}, {{name: b, {CLAIM}}}, {{name: c, hostPath: {{path: {}/data, type: Directory}}}}]}}",
        driver.volume(""),
        driver.home
    );
    assert_eq!(ns.output("p", &pod), format!("flex\nlocal\nflex\n{}", ns.name));
    let uid = ns.get("pods", "p")["metadata"]["uid"].take();
    ns.remove("p");
    assert!(!is_mounted(text(&uid)));
}
