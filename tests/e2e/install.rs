//! The package and its service, under real systemd on cgroup v2. `kubeadm.rs` has the control plane.

use std::io::{Read, Write};
use std::sync::LazyLock;

use crate::config::HEADER;
use crate::credentials::allow_joining;
use crate::harness::*;

/// The .deb, the tarball, the .rpm, the image, the plugin, its krew manifest, the bill of materials and the checksums.
static PACKAGES: LazyLock<Vec<String>> =
    LazyLock::new(|| sh(&format!("scripts/package {KEELET} $(mktemp -d)")).lines().map(Into::into).collect());

const VERSION: &str = concat!("Kubernetes v1.34.3+keelet.", env!("CARGO_PKG_VERSION"));
/// The guest's own packages were only unpacked, so dpkg knows none of them.
const DPKG: &str = "dpkg --force-depends";

#[test]
fn the_package_and_the_tarball_hold_all_their_parts() {
    let dir = sh("mktemp -d");
    let [deb, tarball] = [&PACKAGES[0], &PACKAGES[1]];
    sh(&format!("cd {dir}; dpkg-deb -x {deb} .; mkdir usr/local; tar -xf {tarball} -C usr/local"));
    for prefix in ["/usr", "/usr/local"] {
        let inside = |script: &str| sh(&format!("cd {dir}{prefix}; {script}"));
        assert_eq!(inside("bin/keelet config --max-pods=3 | jq .maxPods"), "3");
        assert!(
            inside("cat lib/systemd/system/keelet.service").contains(&format!("\nExecStart={prefix}/bin/keelet $"))
        );
        assert!(inside("zcat share/man/man8/keelet.8.gz").contains(r"\-\-dynamic\-config\-dir"));
        let complete = "source share/bash-completion/completions/keelet; COMP_WORDS=(keelet --dyn); COMP_CWORD=1
            _keelet keelet --dyn keelet; echo $COMPREPLY";
        assert_eq!(inside(complete), "--dynamic-config-dir");
        inside(
            "ls share/{zsh/*/_keelet,fish/*/keelet.fish,keelet/dynamic-config-{rbac,example}.yaml,doc/keelet/install.md}",
        );
    }
}

#[test]
fn the_rest_of_a_release_is_whole() {
    let [deb, _, rpm, image, plugin, krew, sbom, checksums] = &PACKAGES[..] else { panic!("{PACKAGES:?}") };
    assert_eq!(sh(&format!("cd $(dirname {checksums}); sha256sum --check {checksums} | grep -c ': OK'")), "7");

    let of_deb = sh(&format!(
        "dpkg-deb --fsys-tarfile {deb} | tar -t | grep -v '/$' | sed 's/^.//; s/vendor-comp.*/site-functions\\/_keelet/'"
    ));
    let of_rpm = sh(&format!("rpm --dbpath $(mktemp -d) -qlp {rpm}"));
    assert!(
        of_deb.lines().count() > 20 && of_deb.lines().all(|file| of_rpm.lines().any(|known| known == file)),
        "{of_rpm}"
    );
    assert!(sh(&format!("rpm --dbpath $(mktemp -d) -qp --scripts {rpm}")).contains("keelet deactivate"));

    let layer = format!(
        r#"blob() {{ tar -xOf {image} blobs/$(jq -r "$1.digest" | tr : /); }}
        tar -xOf {image} index.json | blob '.manifests[0]' | blob '.layers[0]'"#
    );
    let version = sh(&format!("cd $(mktemp -d); {{ {layer}; }} | tar -xz; usr/local/bin/keelet --version"));
    assert_eq!(version, VERSION.replace("Kubernetes", "keelet"));

    let completed = format!("cd $(mktemp -d); tar -xf {plugin}; ./kubectl_complete-keelet sw");
    assert!(sh(&completed).starts_with("switch"));
    let checksum = sh(&format!("sha256sum <{plugin} | cut -d' ' -f1"));
    assert!(sh(&format!("cat {krew}")).contains(&format!("sha256: {checksum}")));
    let licence = format!("jq -r '.components[] | select(.name == \"tokio\").licenses[0].expression' {sbom}");
    assert_eq!(sh(&licence), "MIT");
}

fn upload(source: &str, target: &str) {
    let content = std::fs::read(source).unwrap();
    let mut link = guest::connect(&format!("head -c {} >{target}; chmod +x {target}", content.len())).unwrap();
    link.write_all(&content).unwrap();
    link.read_to_end(&mut Vec::new()).unwrap();
}

fn service(property: &str) -> String {
    guest::run(&format!("systemctl show -P {property} kubelet"))
}

/// The program that `kubelet.service` runs.
fn running_program() -> String {
    guest::attempt(&format!("readlink /proc/{}/exe", service("MainPID"))).unwrap_or_default()
}

#[track_caller]
fn await_successor_of(pid: &str) {
    until("a new process", || ![pid, "0"].contains(&service("MainPID").as_str()) && service("ActiveState") == "active");
}

/// `node-b` as a machine that has never seen Kubernetes, until this is dropped.
struct BlankGuest(Space);

impl BlankGuest {
    fn new() -> Self {
        let ns = Space::alone_in_guest();
        guest::run(
            "systemctl stop agent; mkdir -p /root/before /var/lib/dpkg; touch /var/lib/dpkg/status /etc/resolv.conf
             mv /etc/kubernetes /var/lib/kubelet/config.yaml /usr/local/bin/keelet /root/before",
        );
        api::delete(&api::node_path(guest::NAME));
        upload(&PACKAGES[0], "/root/keelet.deb");
        upload(&sh("which kubeadm"), "/usr/bin/kubeadm");
        Self(ns)
    }
}

impl Drop for BlankGuest {
    fn drop(&mut self) {
        api::call("PATCH", &api::node_path(guest::NAME), &json!({"metadata": {"labels": {"keelet.io/config": null}}}));
        let restored = guest::attempt(&format!(
            "systemctl stop kubelet || true; {DPKG} --purge keelet kubelet
             rm -rf /etc/kubernetes /etc/default/kubelet /usr/bin/kubeadm /root/*.deb; cd /root/before
             mv kubernetes /etc; mv config.yaml /var/lib/kubelet; mv keelet /usr/local/bin; systemctl start agent"
        ));
        assert!(restored.is_ok() || std::thread::panicking(), "{restored:?}");
    }
}

#[test]
fn the_package_serves_a_node_from_install_to_removal() {
    let BlankGuest(ns) = &BlankGuest::new();
    guest::run(&format!("{DPKG} -i /root/keelet.deb; systemd-analyze verify --man=no keelet.service"));
    assert_eq!(guest::run("systemctl show -P UnitFileState,ActiveState keelet | sort | xargs"), "disabled inactive");
    assert_eq!((service("LoadState").as_str(), guest::attempt("type kubelet").is_ok()), ("not-found", false));

    guest::run("keelet activate");
    assert_eq!([guest::run("kubelet --version"), service("UnitFileState")], [VERSION, "enabled"]);
    join();
    let pod = ns.run("p", &format!(
        "{{run: 'echo kept >/v/f; {IDLE}', volumeMounts: [{{name: v, mountPath: /v}}], spec: {{volumes: [{{name: v, emptyDir: {{}}}}]}}}}"
    ));
    let id = text(&main_status(&pod)["containerID"]).trim_start_matches("containerd://");
    let processes =
        || guest::run(&format!("cat /sys/fs/cgroup/kubepods.slice/*/*/cri-containerd-{id}.scope/cgroup.procs"));
    let data = format!("cat /var/lib/kubelet/pods/{}/volumes/*empty-dir/v/f", text(&pod["metadata"]["uid"]));
    until("the pod's write", || guest::attempt(&data).is_ok() && processes().lines().count() == 2);
    let before = processes();

    check_the_journal();
    check_that_the_watchdog_ends_a_trial(ns);

    let pid = service("MainPID");
    guest::run(&format!("echo '# An older unit.' >>/etc/systemd/system/kubelet.service; {DPKG} -i /root/keelet.deb"));
    await_successor_of(&pid);
    assert!(!guest::run("systemctl cat kubelet").contains("An older unit"));
    assert_eq!(ns.exec("p", "cat /v/f"), "kept");

    guest::run(&format!("{DPKG} --purge keelet"));
    assert_eq!([service("LoadState"), service("MainPID")], ["not-found", "0"]);
    assert_eq!(guest::run("find /etc/systemd/system /usr/local/bin -name '*kubelet*' -o -name '*keelet*'"), "");
    assert_eq!([processes(), guest::run(&data)], [&before, "kept"]);

    check_the_switch_beside_upstream();
    guest::run("kubeadm reset --force");
    assert_eq!(
        [
            service("ActiveState"),
            guest::run(
                "ls /var/lib/kubelet; CONTAINERD_SUPPRESS_DEPRECATION_WARNINGS=1 ctr -n k8s.io containers ls -q"
            )
        ],
        ["inactive", ""]
    );
}

fn join() {
    allow_joining();
    let discovery = sh("kubectl -n kube-public get configmap cluster-info -o jsonpath={.data.kubeconfig}");
    guest::write("/root/discovery.conf", &discovery);
    guest::write("/etc/default/kubelet", "KUBELET_EXTRA_ARGS=--dynamic-config-dir=/var/lib/kubelet/dynamic-config\n");
    let token = sh("kubeadm token create");
    guest::run(&format!("kubeadm join --discovery-file=/root/discovery.conf --tls-bootstrap-token={token}"));
    api::await_schedulable(guest::NAME);
    assert_eq!([service("Type"), service("StatusText"), running_program()], ["notify", "Running", "/usr/bin/keelet"]);
}

/// An entry has its level as a field, and repeats neither that nor the time.
fn check_the_journal() {
    let entries = guest::run("journalctl -u kubelet -t keelet -p info..info -o cat");
    assert!(entries.lines().any(|entry| entry.starts_with("starting version=")), "{entries}");
    assert!(!guest::run("journalctl -u kubelet -t keelet -p warning -o cat").contains("starting version="));
}

fn check_that_the_watchdog_ends_a_trial(ns: &Space) {
    sh("kubectl apply -f packaging/dynamic-config-rbac.yaml");
    let config_map = json!({"metadata": {"name": ns.name}, "data": {"kubelet": format!("{HEADER}maxPods: 33")}});
    api::create("/api/v1/namespaces/keelet-system/configmaps", &config_map);
    sh(&format!("kubectl label node {} keelet.io/config={}", guest::NAME, ns.name));
    let await_reason = |reason| {
        until(reason, || condition(&api::get(&api::node_path(guest::NAME)), "KubeletConfigOk")["reason"] == reason);
    };
    await_reason("OnTrial");
    let pid = service("MainPID");
    let fed = service("WatchdogTimestampMonotonic");
    until("the watchdog to be fed", || service("WatchdogTimestampMonotonic") != fed);
    assert_eq!(service("MainPID"), pid);

    guest::run(&format!("kill -STOP {pid}"));
    await_reason("RolledBack");
    await_successor_of(&pid);
    assert!(guest::run("journalctl -u kubelet -o cat").contains("Watchdog timeout"));
}

/// Upstream's kubelet, packaged with a unit and kubeadm's drop-in in their usual places.
fn install_upstream() {
    let deb = sh(r#"cd $(mktemp -d); units=root/usr/lib/systemd/system; mkdir -p root/DEBIAN $units/kubelet.service.d
        install -D $(which kubelet) root/usr/bin/kubelet
        printf '%s\n' 'Package: kubelet' 'Version: 1.34' 'Architecture: all' 'Description: upstream' >root/DEBIAN/control
        printf '%s\n' [Service] ExecStart=/usr/bin/kubelet Restart=always [Install] WantedBy=multi-user.target >$units/kubelet.service
        { echo [Service]; echo ExecStart=; grep -E '^(Environment|ExecStart)' $OLDPWD/systemd/keelet.service; } |
          sed 's|=keelet|=/usr/bin/kubelet|; s| .KEELET_ARGS||' >$units/kubelet.service.d/10-kubeadm.conf
        dpkg-deb -Znone --build root kubelet.deb >&2; realpath kubelet.deb"#);
    upload(&deb, "/root/kubelet.deb");
    guest::run(&format!("{DPKG} -i /root/kubelet.deb; systemctl daemon-reload; systemctl enable --now kubelet"));
}

/// It ends with keelet active.
fn check_the_switch_beside_upstream() {
    let state = || [running_program(), guest::run("type -p kubelet"), service("UnitFileState")];
    let upstream = ["/usr/bin/kubelet", "/usr/bin/kubelet", "enabled"];
    let keelet = ["/usr/bin/keelet", "/usr/local/bin/kubelet", "enabled"];
    guest::write("/etc/default/kubelet", "");
    install_upstream();
    let pid = service("MainPID");
    guest::run(&format!("{DPKG} -i /root/keelet.deb"));
    assert_eq!((state(), service("MainPID")), (upstream.map(String::from), pid));

    let own_flags = "/etc/systemd/system/kubelet.service.d/20-own.conf";
    guest::write(own_flags, "[Service]\nExecStart=\nExecStart=/usr/bin/kubelet --max-pods=5\n");
    let refusal = guest::attempt("systemctl daemon-reload; keelet activate").unwrap_err();
    assert!(refusal.contains("--max-pods=5, which would be lost"), "{refusal}");
    guest::run(&format!("rm {own_flags}; systemctl daemon-reload"));

    for (command, wanted) in [("activate", keelet), ("deactivate", upstream), ("activate", keelet)] {
        guest::run(&format!("keelet {command}"));
        until(&format!("{wanted:?} after {command}"), || state() == wanted);
    }
}
