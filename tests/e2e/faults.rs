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

#[test]
fn a_start_in_flight_outlives_the_agent() {
    let ns = Space::alone();
    let first = "{name: first, run: 'until [ -e /tmp/go ]; do sleep .1; done'}";
    ns.pod("p", &format!("{{run: echo ran, spec: {{restartPolicy: Never, initContainers: [{first}, {{name: second, run: 'sleep 1'}}]}}}}"));
    let init = |pod: &Value| pod["status"]["initContainerStatuses"][0].clone();
    let pod = ns.wait("p", "its first container", |pod| init(pod)["state"]["running"].is_object());
    let pid = &cri::processes(&ns.name)[text(&init(&pod)["containerID"]).trim_start_matches("containerd://")];
    let shim = sh(&format!("ps -o ppid= -p {pid}"));

    // With the agent away the first container ends. Then the shim freezes, and the second start hangs in it.
    agent::stop(Signal::TERM);
    sh(&format!("touch /proc/{pid}/root/tmp/go"));
    until("the first container's end", || cri::processes(&ns.name).len() == 1);
    until("its task's removal", || !sh("ctr -n k8s.io tasks ls").contains(&format!(" {pid} ")));
    sh(&format!("kill -STOP {shim}"));
    let frozen = Afterwards(format!("kill -CONT {shim}"));
    agent::start("", "");
    until("the call", || explain(&format!("{}/p", ns.name)).contains("  StartContainer for second, since"));
    agent::stop(Signal::KILL);
    agent::start("", "");
    drop(frozen);
    let ended = ns.ended("p");
    assert_eq!((text(&ended["status"]["phase"]), ns.logs("p", "").as_str()), ("Succeeded", "ran\n"), "{ended}");
}

#[test]
fn while_cut_off_containers_restart_and_routing_follows_them() {
    let ns = Space::alone();
    let web = format!(
        "{{run: '{WEB}', metadata: {{labels: {{app: web}}}}, readinessProbe: {{httpGet: {{port: 8080}}, periodSeconds: 1}}}}"
    );
    let ([a, b], address) = (["a", "b"].map(|name| ns.run(name, &web)), ns.expose());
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
        assert_eq!(sh("curl -sk https://127.0.0.1:10250/healthz"), "ok");
        let huge = "-H @<(printf 'X: %0999999d' 0) -o /dev/null -w '%{http_code}' https://127.0.0.1:10250/healthz";
        assert_ne!(sh(&format!("curl -sk --http1.1 {huge} || true")), "200");

        sh("timeout 170 openssl s_client -quiet -connect 127.0.0.1:10250 &>/dev/null || [ $? != 124 ]");
        for mut link in silent {
            link.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
            link.read_to_end(&mut Vec::new()).unwrap();
        }
    });
}
