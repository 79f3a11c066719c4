//! What a restart of the agent must not change, and what it has to catch up on.

use crate::harness::agent::Signal;
use crate::harness::*;

#[test]
fn a_restart_disturbs_no_pod() {
    let ns = Space::alone();
    ns.pod("doomed", "");
    ns.pod("starting", "startupProbe: {exec: {command: ['false']}, periodSeconds: 1, failureThreshold: 9999}");
    ns.run("probed", "readinessProbe: {exec: {command: ['true']}, timeoutSeconds: 60}");
    ns.finish("done", "run: 'true'");
    ns.ready("doomed");
    ns.wait("starting", "its start", |pod| pod["status"]["phase"] == "Running");
    let versions =
        || ["starting", "probed", "done"].map(|name| ns.get("pods", name)["metadata"]["resourceVersion"].take());
    let before = versions();
    let since = condition(&api::node(), "Ready")["lastTransitionTime"].clone();

    agent::stop(Signal::KILL);
    api::delete(&ns.path("pods", "doomed"));
    agent::start("", "");
    ns.gone("doomed");
    stays("the pods' status", 3, || versions() == before);
    assert_eq!(condition(&api::node(), "Ready")["lastTransitionTime"], since);
}

#[test]
fn orphans_go_but_never_through_a_mount() {
    let ns = Space::alone();
    let data = tempfile::tempdir().unwrap();
    let uid = ns.run("forced", "")["metadata"]["uid"].take();
    agent::stop(Signal::TERM);
    api::delete(&format!("{}?gracePeriodSeconds=0", ns.path("pods", "forced")));
    let [forced, plain, mounted] = [text(&uid), "plain", "mounted"].map(|uid| format!("/var/lib/kubelet/pods/{uid}"));
    let data = data.path().display();
    sh(&format!("mkdir -p {plain}/containers/c {mounted}/x; touch {data}/kept; mount --bind {data} {mounted}/x"));
    let mount = Afterwards(format!("umount {mounted}/x"));

    agent::start("", "");
    let exists = |path: &str| std::fs::exists(path).unwrap();
    until("the clean-up", || {
        !exists(&plain) && !exists(&forced) && agent::log().contains("mounted/x is still mounted")
    });
    drop(mount);
    until("the last orphan to go", || !exists(&mounted));
    assert!(exists(&format!("{data}/kept")));
}

/// A deletion whose caller dies leaves the pod at a grace of zero. A finalizer holds this one in that state.
#[test]
fn a_deletion_that_was_cut_short_is_asked_for_again() {
    let ns = Space::alone();
    ns.run("p", "metadata: {finalizers: [test.example/keep]}");
    agent::stop(Signal::KILL);
    api::call("DELETE", &ns.path("pods", "p"), &json!({"gracePeriodSeconds": 0}));
    agent::start("", "");
    until("keelet's deletion", || text(&api::from_node("/metrics")).contains("method=\"DELETE\""));
    ns.patch("pods", "p", "metadata: {finalizers: null}");
    ns.gone("p");
}

#[test]
fn exec_and_logs_wait_for_the_first_list_of_pods() {
    let ns = Space::alone();
    ns.run("p", "run: echo said; exec tini -sg -- sleep 9999");
    let outage = cut_off("reject with tcp reset");
    agent::restart("authorization: {mode: AlwaysAllow}", "");
    std::thread::scope(|scope| {
        let asks = ["exec p -- echo said", "logs p"].map(|words| format!("kubectl -n {} {words}", ns.name));
        let answers = asks.map(|command| scope.spawn(move || sh(&command)));
        // Should they ask only later, they get the same answers.
        std::thread::sleep(std::time::Duration::from_secs(1));
        drop(outage);
        assert_eq!(answers.map(|answer| answer.join().unwrap()), ["said"; 2]);
    });
}
