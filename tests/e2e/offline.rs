//! `--offline-start`.

use crate::harness::agent::Signal;
use crate::harness::*;
use crate::storage::{CLAIM, claim, mounting};

const CACHE: &str = "/var/lib/kubelet/keelet/offline";

/// Takes what a power cut takes: processes, volumes in memory, and rules.
fn cut_power(ns: &Space) {
    agent::stop(Signal::KILL);
    sh(&format!("kill -KILL {} || true", Vec::from_iter(cri::processes(&ns.name).into_values()).join(" ")));
    until("the pods' end", || cri::processes(&ns.name).is_empty());
    sh(&format!("findmnt -rno TARGET | grep ^/var/lib/kubelet/pods/ | xargs umount; {KEELET} cleanup"));
}

#[test]
fn pods_and_services_return_without_the_api_server_unless_they_must_not_run_twice() {
    let ns = Space::alone();
    ns.create("secrets", "s", "stringData: {index.html: from-a-file, WORD: from-the-environment}");
    let web = "
        run: test -s /var/run/secrets/kubernetes.io/serviceaccount/token &&
          echo $WORD $(cat /v/index.html) >/tmp/index.html && exec tini -sg -- httpd -fp 8080 -h /tmp
        envFrom: [{secretRef: {name: s}}]
        volumeMounts: [{name: v, mountPath: /v}]
        metadata: {labels: {app: web}}
        spec: {volumes: [{name: v, secret: {secretName: s}}]}";
    let before = ns.run("web", web);
    let address = ns.expose();
    // The flag comes after the pod, as in a takeover.
    agent::restart("", "--offline-start");
    let owner = "{apiVersion: example.com/v1, kind: StatefulSet, name: s, uid: u}";
    ns.run("member", &format!("metadata: {{ownerReferences: [{owner}]}}"));
    ns.run("once", "spec: {restartPolicy: Never}");
    ns.run("doomed", "");
    ns.run("deleted", "");
    ns.remove("deleted");
    until("the Service", || !fetch(&address).is_empty());
    assert_eq!(sh(&format!("find {CACHE} -perm /077")), "");

    cut_power(&ns);
    let outage = cut_off("drop");
    api::delete(&format!("{}?gracePeriodSeconds=0", ns.path("pods", "doomed")));
    agent::start("", "--offline-start");
    until("the pod behind its Service", || fetch(&address) == "from-the-environment from-a-file");
    until("web and doomed", || cri::processes(&ns.name).len() == 4);
    let running = cri::processes(&ns.name);
    stays("the others' rest", 2, || cri::processes(&ns.name) == running);
    assert!(explain(&format!("{}/member", ns.name)).contains("StatefulSet must not run twice"));

    drop(outage);
    let after = ns.wait("web", "the news", |pod| main_status(pod)["restartCount"] == 1 && holds(pod, "Ready"));
    assert!(running.values().any(|pid| *pid == cri::pid_of(&after)));
    assert_ne!(after["status"]["podIP"], before["status"]["podIP"]);
    ns.wait("member", "its return", |pod| main_status(pod)["restartCount"] == 1 && holds(pod, "Ready"));
    assert_eq!(main_status(&ns.ended("once"))["restartCount"], 0);
    until("doomed to go", || explain(&format!("{}/doomed", ns.name)).contains("knows no pod"));

    let holds_the_secret =
        || attempt(&format!("grep -rq $(printf from-a-file | base64) {CACHE}"), b"").status.success();
    assert!(holds_the_secret());
    ns.remove("web");
    until("the Secret to leave the disk", || !holds_the_secret());
    agent::restart("", "");
    assert!(!std::fs::exists(CACHE).unwrap());
}

#[test]
fn after_a_real_power_cut_a_local_volume_is_mounted_and_a_remote_one_waits() {
    let ns = Space::alone_in_guest();
    guest::restart_agent("", "--offline-start");
    let driver = "/usr/libexec/kubernetes/kubelet-plugins/volume/exec/test~any/any";
    guest::write(driver, "#!/bin/sh\necho '{\"status\": \"Success\", \"capabilities\": {\"attach\": false}}'\n");
    guest::run(&format!("chmod +x {driver}; mkdir -p /var/lib/kept"));
    claim(&ns, "local: {path: /var/lib/kept}");
    let boots = format!("echo boot >>/v/f; {IDLE}");
    ns.pod("remote", &mounting("flexVolume: {driver: test/any}", IDLE, ""));
    ns.run("local", &mounting(CLAIM, &boots, ""));
    ns.ready("remote");
    until("the first boot", || guest::attempt("cat /var/lib/kept/f; sync").is_ok_and(|boots| boots == "boot"));

    guest::power_off();
    sh("nft 'table ip away { chain in { type filter hook input priority 0; iifname tap0 tcp dport 6443 drop; }; }'");
    let outage = Afterwards("nft delete table ip away".into());
    guest::boot();
    until("the second boot", || guest::run("cat /var/lib/kept/f") == "boot\nboot");
    assert!(guest::run(&format!("keelet explain {}/remote", ns.name)).contains("may have taken its volume v"));
    drop(outage);
    ns.wait("remote", "its return", |pod| main_status(pod)["restartCount"] == 1 && holds(pod, "Ready"));
}
