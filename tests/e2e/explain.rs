//! `keelet explain`.

use crate::harness::*;

#[track_caller]
fn await_mention(subject: &str, parts: &[&str]) {
    until(&format!("{parts:?} about {subject:?}"), || {
        let answer = explain(subject);
        parts.iter().all(|part| answer.contains(part))
    });
}

#[test]
fn it_names_what_pods_wait_for_also_offline() {
    let ns = Space::alone();
    let of = |pod: &str| format!("{}/{pod}", ns.name);
    ns.pod(
        "hungry",
        "{volumeMounts: [{name: v, mountPath: /v}], spec: {volumes: [{name: v, secret: {secretName: absent}}]}}",
    );
    ns.pod("shy", "readinessProbe: {exec: {command: [sh, -c, 'printf \"\\033[2J\"; false']}, periodSeconds: 1}");
    let frozen = cri::freeze_shim(&ns.run("sick", ""));
    await_mention(&of("sick"), &["Waiting for nothing", "Start-up took", "RunPodSandbox", "StartContainer for main"]);
    await_mention(&of("shy"), &["the readiness probe of main", "Unhealthy"]);
    assert!(!explain(&of("shy")).contains('\x1b'));
    api::delete(&ns.path("pods", "sick"));
    await_mention(&of("sick"), &["StopContainer for main"]);

    let _outage = cut_off("reject with tcp reset");
    await_mention("", &["unreachable", &of("sick"), "StopContainer", &of("hungry"), "\"absent\" not found"]);
    let report: Value = explain(&format!("{} -o json", of("hungry"))).parse().unwrap();
    let wait = &report["waitingFor"][0];
    assert!(
        wait["what"] == "volume v" && text(&wait["cause"]).contains("absent") && wait["since"].is_string(),
        "{report}"
    );
    drop(frozen);

    await_mention("nowhere/none", &["knows no pod"]);
    await_mention("word", &["neither"]);
    assert_eq!(sh("stat -c %a /var/lib/kubelet/keelet/explain.sock"), "600");
}

#[test]
fn it_shows_where_a_services_traffic_goes() {
    let ns = Space::new();
    let address = ns.expose();
    let subject = format!("service/{}/s", ns.name);
    await_mention(&subject, &[&address, "rejected, because no endpoint is ready"]);
    let pod = ns.run("up", "metadata: {labels: {app: web}}");
    ns.pod("down", "{metadata: {labels: {app: web}}, readinessProbe: {exec: {command: ['false']}}}");
    await_mention(&subject, &["goes to 1 of 2 endpoints", "not ready"]);
    let report: Value = explain(&format!("{subject} -o json")).parse().unwrap();
    assert_eq!(
        report["ports"][0]["frontends"][0]["goesTo"],
        json!([format!("{}:8080", text(&pod["status"]["podIP"]))])
    );
    await_mention(&format!("service/{}/none", ns.name), &["is not routed"]);
}

#[test]
fn a_secrets_value_reaches_no_log_event_or_explanation() {
    let ns = Space::new();
    let value = "correct-horse-battery";
    ns.create("secrets", "s", &format!("stringData: {{WORD: {value}}}"));
    let from_secret = "envFrom: [{secretRef: {name: s}}]";
    ns.pod("command", &format!("{{{from_secret}, command: ['$(WORD)']}}"));
    ns.pod(
        "probe",
        &format!(
            "{{{from_secret}, readinessProbe: {{exec: {{command: [sh, -c, 'echo $WORD; false']}}, periodSeconds: 1}}}}"
        ),
    );
    ns.event("Failed", "[secret]");
    ns.event("Unhealthy", "[secret]");
    let explained = ["command", "probe"].map(|pod| explain(&format!("{}/{pod} -o json", ns.name))).concat();
    assert!(![explained, ns.get("events", "").to_string(), agent::log()].iter().any(|said| said.contains(value)));
}
