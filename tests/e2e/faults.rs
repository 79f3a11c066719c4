//! Faults stay small: a frozen shim, a runtime that restarts, an API server that is gone, clients that say nothing.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use crate::harness::agent::Signal;
use crate::harness::*;

fn has_restarted(pod: &Value) -> bool {
    main_status(pod)["restartCount"] == 1 && holds(pod, "Ready")
}

#[test]
fn a_frozen_shim_holds_up_its_own_pod_only() {
    let ns = Space::alone();
    let victim = cri::pid_of(&ns.run("other", ""));
    let frozen = cri::freeze_shim(&ns.run("sick", ""));
    api::delete(&ns.path("pods", "sick"));
    sh(&format!("kill -KILL {victim}"));
    ns.wait("other", "its restart", has_restarted);
    assert_eq!(ns.output("new", "run: echo fine"), "fine");
    drop(frozen);
    ns.gone("sick");
}

/// Until this is dropped, a bash script runs before each call of runc, with its arguments.
pub fn wrap_runc(script: &str) -> Afterwards {
    let wrapper = format!("#!/bin/bash\n{script}\nexec /run/runc-real \"$@\"");
    let real = "touch /run/runc-real; mount --bind --make-private $(which runc) /run/runc-real";
    sh(&format!("{real}; echo {} >/run/runc-slow; chmod +x /run/runc-slow", quoted(&wrapper)));
    sh("mount --bind /run/runc-slow $(which runc)");
    Afterwards("umount -l $(which runc); rm -f /run/stalled".into())
}

/// Until this is dropped, runc waits before one of its commands for any container but a sandbox.
fn stall_runc(command: &str) -> Afterwards {
    wrap_runc(&format!(
        r#"if [[ " $* " == *" {command} "* ]] && grep -qs 'container-type":"container' /run/containerd/*task/k8s.io/${{!#}}/config.json; then
          touch /run/stalled; while [[ -e /run/stalled ]]; do sleep .1; done
        fi"#
    ))
}

#[test]
fn post_start_runs_though_the_agent_died_in_the_start() {
    let ns = Space::alone();
    let stall = stall_runc("start");
    ns.pod("p", "lifecycle: {postStart: {exec: {command: [sh, -c, 'echo ran >>/tmp/hook']}}}");
    until("the call", || std::fs::exists("/run/stalled").unwrap());
    agent::stop(Signal::KILL);
    drop(stall);
    until("the container", || cri::processes(&ns.name).len() == 2);
    agent::start("", "");
    ns.ready("p");
    assert_eq!(ns.exec("p", "cat /tmp/hook"), "ran");
}

#[test]
fn a_start_outlives_the_agent_or_is_redone_if_nothing_has_run() {
    let ns = Space::alone();
    for (command, loses_its_holder) in [("start", false), ("create", true)] {
        let stall = stall_runc(command);
        ns.pod(command, "{run: echo ran, spec: {restartPolicy: Never}}");
        until("the call", || std::fs::exists("/run/stalled").unwrap());
        let holder = sh(&format!("pgrep -P {} -f hold-socket", agent::pid()));
        agent::stop(Signal::KILL);
        if loses_its_holder {
            sh(&format!("kill {holder}"));
        }
        agent::start("", "");
        until("a second call", || {
            explain(&format!("{}/{command}", ns.name)).contains("StartContainer for main, since")
        });
        drop(stall);
        let status = ns.ended(command)["status"].take();
        assert_eq!((text(&status["phase"]), ns.logs(command, "").as_str()), ("Succeeded", "ran\n"), "{status}");
        assert_eq!(status["containerStatuses"][0]["restartCount"], 0);
    }
}

#[test]
fn while_cut_off_containers_restart_and_routing_follows_them() {
    let ns = Space::alone();
    let web = format!(
        "{{run: '{WEB}', metadata: {{labels: {{app: web}}}}, readinessProbe: {{httpGet: {{port: 8080}}, periodSeconds: 1}}}}"
    );
    let [a, b] = ["a", "b"].map(|name| ns.run(name, &web));
    let address = ns.expose();
    let answers = || sh(&format!("for _ in $(seq 20); do curl -sf -m 1 {address} || echo x; done | sort -u | xargs"));
    until("both pods", || answers() == "a b");

    let outage = cut_off("drop");
    sh(&format!("rm /proc/{}/root/tmp/index.html", cri::pid_of(&b)));
    until("the ready pod alone", || answers() == "a");
    // A new sandbox has a new address, of which the EndpointSlice knows nothing.
    sh(&format!("kill -KILL $(pgrep -oP $(ps -o ppid= -p {}))", cri::pid_of(&a)));
    until("the pod's new address", || explain(&format!("service/{}/s", ns.name)).contains("new address"));
    until("an answer from there", || answers() == "a");
    drop(outage);
    ns.wait("a", "the news", has_restarted);
    ns.wait("b", "the news", |pod| !holds(pod, "Ready"));
}

#[test]
fn silent_clients_are_shown_out_and_lock_nobody_out() {
    // With an agent of its own, because this takes over a minute.
    in_namespaces_of_its_own(|| {
        sh("scripts/cluster network runtime");
        agent::launch("", &format!("{KEELET} --fail-swap-on=false --oom-score-adj=0"));
        agent::await_health();
        let connect = |port: u16| TcpStream::connect(("127.0.0.1", port)).unwrap();
        let mut silent: Vec<_> = (0..300).map(|index| connect([10250, 10248][index % 2])).collect();
        silent[1].write_all(b"GET /healthz HTTP/1.1\r\nX-Never-Ends: ").unwrap();
        silent[3].write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0").unwrap();
        assert_eq!(sh("curl -sk https://127.0.0.1:10250/healthz"), "Unauthorized");
        let huge = "-H @<(printf 'X: %0999999d' 0) -o /dev/null -w '%{http_code}' https://127.0.0.1:10250/healthz";
        assert_ne!(sh(&format!("curl -sk --http1.1 {huge} || true")), "200");

        sh("timeout 170 openssl s_client -quiet -connect 127.0.0.1:10250 &>/dev/null || [ $? != 124 ]");
        for mut link in silent {
            link.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
            link.read_to_end(&mut Vec::new()).unwrap();
        }
    });
}

#[test]
fn stalled_log_followers_hold_no_log_in_memory() {
    let ns = Space::alone();
    ns.run("p", &format!("run: yes $(printf %0999d 0) | head -n 8000; echo end; {IDLE}"));
    until("the whole log", || ns.logs("p", "tailLines=1") == "end\n");
    let kibibytes = || sh(&format!("ps -o rss= -p {}", agent::pid())).parse::<u32>().unwrap();
    let before = kibibytes();
    let pki = "/etc/kubernetes/pki";
    let follow = format!(
        "--cert {pki}/admin.crt --key {pki}/admin.key 'https://{NODE_IP}:10250/containerLogs/{}/p/main?follow=true'",
        ns.name
    );
    std::thread::scope(|scope| {
        for version in ["--http1.1", "--http2"].repeat(10) {
            let stall = format!("curl -skN -m 9 {version} {follow} | (head -c 3; sleep 8)");
            scope.spawn(move || assert_eq!(sh(&stall), "000"));
        }
        // Twenty copies would take 160 MiB.
        stays("the agent's size", 6, || kibibytes() < before + (32 << 10));
    });
}
