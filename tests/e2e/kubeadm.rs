//! kubeadm's `init`, `upgrade` and `reset`, with the control plane as keelet's static pods.
//!
//! It runs natively, because a control plane is too slow under emulation. `install.rs` has real systemd, and `join`.

use crate::harness::*;

const COMPONENTS: [&str; 3] = ["kube-apiserver", "kube-controller-manager", "kube-scheduler"];

/// These namespaces have no init system. This runs the command line of keelet's unit when kubeadm says so.
const SYSTEMCTL: &str = r#"#!/bin/bash
    [[ $2 == kubelet* || $1 == daemon-reload ]] || { echo "Loaded: not-found"; exit 4; }
    if [[ $1 == stop || $1 == restart ]] && [[ -e /run/kubelet.pid ]]; then
      kill "$(cat /run/kubelet.pid)"
      flock /run/kubelet.lock rm /run/kubelet.pid
    fi
    if [[ $1 == start || $1 == restart ]] && [[ ! -e /run/kubelet.pid ]]; then
      while read -r setting; do declare "$setting"; done < <(sed -n 's/^Environment="\(.*\)"/\1/p' /run/bin/keelet.service)
      source /var/lib/kubelet/kubeadm-flags.env
      eval "flock --no-fork /run/kubelet.lock kubelet $(sed -n 's/^ExecStart=keelet//p' /run/bin/keelet.service) &" \
        >>"$KEELET_LOGS/kubeadm-keelet.log" 2>&1
      echo $! >/run/kubelet.pid
    fi"#;

/// Returns the version before kubeadm's own, and its own.
fn versions() -> [String; 2] {
    let new = sh("kubeadm version -o short");
    let (release, patch) = new.rsplit_once('.').unwrap();
    [format!("{release}.{}", patch.parse::<u32>().unwrap() - 1), new]
}

fn run(script: &str) -> String {
    sh(&format!("export PATH=/run/bin:$PATH KUBECONFIG=/etc/kubernetes/admin.conf; {script}"))
}

fn kubeadm(arguments: &str) {
    run(&format!("set -o pipefail; kubeadm {arguments} 2>&1 | tee -a {} >&2", log_path("kubeadm-run")));
}

/// Both versions' images hold the same programs. They need the dynamic loader, and etcd also the C library.
fn push_images() {
    let libraries = sh("ldd $(which etcd) | grep -oP '/\\S+' | sed 's/.*/&=&/' | xargs");
    let push = |name: &str, tag: &str| {
        sh(&format!("scripts/image localhost:5000/{name}:{tag} {{}} $(which {name})=bin/{name} {libraries}"))
    };
    let retag = |name: &str, from: &str, to: &str| {
        let manifests = format!("localhost:5000/v2/{name}/manifests");
        let format = "application/vnd.oci.image.manifest.v1+json";
        sh(&format!(
            "curl -f -H Accept:{format} {manifests}/{from} | curl -f -X PUT -H Content-Type:{format} --data-binary @- {manifests}/{to}"
        ))
    };
    let [old, new] = versions();
    for name in COMPONENTS {
        push(name, &old);
        retag(name, &old, &new);
    }
    push("etcd", "3.4.23-0");
    // Before an upgrade, kubeadm runs this as a Job. The runtime has its own for sandboxes.
    let tag = sh(&format!("kubeadm config images list --kubernetes-version={new} | grep -oP '/pause:\\K.*'"));
    sh(&format!(r#"scripts/image localhost:5000/pause:{tag} '{{"Entrypoint": ["true"]}}'"#));
}

fn write_configuration() {
    let [old, _] = versions();
    let cluster = format!(
        "
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {{advertiseAddress: {NODE_IP}}}
nodeRegistration: {{criSocket: 'unix:///run/containerd/containerd.sock', taints: []}}
patches: {{directory: /run/patches}}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: {old}
imageRepository: localhost:5000
encryptionAlgorithm: ECDSA-P256
etcd: {{local: {{imageTag: 3.4.23-0}}}}
dns: {{disabled: true}}
proxy: {{disabled: true}}
---
{}cgroupDriver: cgroupfs",
        std::fs::read_to_string("scripts/kubelet.yaml").unwrap()
    );
    // Debian's etcd is older than the routes that kubeadm probes.
    let probes = ["livenessProbe", "readinessProbe", "startupProbe"]
        .map(|probe| format!("{probe}: {{httpGet: {{path: /health}}}}"));
    let patch = format!("spec: {{containers: [{{name: etcd, {}}}]}}", probes.join(", "));
    sh(&format!("mkdir /run/bin /run/patches; ln -s {KEELET} /run/bin/kubelet; cp systemd/keelet.service /run/bin"));
    for (path, content) in
        [("/run/cluster.yaml", &*cluster), ("/run/patches/etcd.yaml", &patch), ("/run/bin/systemctl", SYSTEMCTL)]
    {
        sh(&format!("echo {} >{path}; chmod +x {path}", quoted(content)));
    }
}

fn ready_mirror(name: &str) -> Value {
    wait_for(&format!("the mirror pod of {name}"), || {
        let pod = run(&format!("kubectl -n kube-system get pod {name}-{NODE} -o json || true")).parse().ok()?;
        holds(&pod, "Ready").then_some(pod)
    })
}

#[test]
fn kubeadm_inits_upgrades_and_resets_a_control_plane() {
    in_namespaces_of_its_own(init_upgrade_and_reset);
}

fn init_upgrade_and_reset() {
    // In memory, the registry takes minutes over layers of this size.
    sh(
        "REGISTRY_STORAGE=\"{filesystem: {rootdirectory: $TMPDIR/registry}}\" scripts/cluster network runtime registries",
    );
    push_images();
    write_configuration();
    // These checks judge the machine and its speed, which the tests do not choose, and a CoreDNS that is not installed.
    let lenient = "--ignore-preflight-errors=SystemVerification,NumCPU,Mem,Swap,CreateJob,CoreDNSUnsupportedPlugins,CoreDNSMigration";

    kubeadm(&format!("init --config=/run/cluster.yaml {lenient}"));
    assert!(run("cat /etc/kubernetes/kubelet.conf").contains("kubelet-client-current.pem"));
    assert!(run("kubectl get nodes").contains("+keelet."));
    let for_drivers = run("cd /var/lib/kubelet; stat -c %a pods plugins plugins_registry | xargs");
    assert_eq!(for_drivers, "750 750 750", "a node that never had a volume lacks what CSI drivers mount");
    let old = COMPONENTS.map(ready_mirror);
    let etcd = ready_mirror("etcd");
    let agent_pid = run("cat /run/kubelet.pid");
    let etcd_pid = run("pgrep -x etcd");

    let [_, version] = versions();
    kubeadm(&format!("upgrade apply {version} --force --patches=/run/patches {lenient}"));
    for (name, old) in COMPONENTS.iter().zip(old) {
        let new = ready_mirror(name);
        assert_eq!(new["spec"]["containers"][0]["image"], format!("localhost:5000/{name}:{version}"));
        assert_ne!(new["metadata"]["uid"], old["metadata"]["uid"]);
    }
    assert_eq!(ready_mirror("etcd")["metadata"]["uid"], etcd["metadata"]["uid"]);
    assert_eq!(run("pgrep -x etcd"), etcd_pid);
    run(&format!("kill -0 {agent_pid}"));
    let pod = format!("kubectl run p --image={IMAGE} --restart=Never -- echo scheduled");
    run(&format!("{pod}; kubectl wait pod/p --for=jsonpath={{.status.phase}}=Succeeded --timeout=3m"));
    assert_eq!(run("kubectl logs p"), "scheduled");

    kubeadm("reset --force");
    assert_eq!(run("ctr -n k8s.io containers ls -q; ls -A /var/lib/kubelet; pgrep -x 'kubelet|etcd' || true"), "");
}
