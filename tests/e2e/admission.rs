//! Pods that the node refuses, and pods that have to make room.

use crate::harness::*;

#[test]
fn a_refused_pod_fails_once_with_its_reason() {
    let ns = Space::new();
    let cases = [
        ("resources: {requests: {cpu: '500'}}", "OutOfcpu"),
        ("spec: {nodeSelector: {absent: label}}", "NodeAffinity"),
        ("spec: {securityContext: {sysctls: [{name: kernel.msgmax, value: '9000'}]}}", "SysctlForbidden"),
    ];
    for (index, (short, reason)) in cases.into_iter().enumerate() {
        let name = format!("p{index}");
        api::create(&ns.path("pods", ""), &merged(ns.manifest(&name, short), json!({"spec": {"nodeName": NODE}})));
        let status = ns.ended(&name)["status"].take();
        assert_eq!((text(&status["phase"]), text(&status["reason"])), ("Failed", reason));
        assert_eq!(ns.event(reason, "")["count"], 1);
    }
    assert!(find_event(&ns.name, "Created", "").is_none());
}

#[test]
fn a_critical_pod_preempts_another() {
    let ns = Space::new();
    let resource = format!("test.example/{}", ns.name);
    let status = format!("{}/status", api::node_path(NODE));
    api::patch(&status, &json!({"status": {"capacity": {&resource: "1"}}}));
    until("the resource to be allocatable", || api::node()["status"]["allocatable"][&resource] == "1");
    let needs = format!("resources: {{limits: {{{resource}: '1'}}}}");
    ns.run("victim", &needs);
    ns.run("critical", &format!("{{{needs}, spec: {{nodeName: {NODE}, priorityClassName: system-node-critical}}}}"));
    let victim = ns.ended("victim");
    assert!(victim["status"]["reason"] == "Preempting" && holds(&victim, "DisruptionTarget"));
    api::patch(&status, &json!({"status": {"capacity": {&resource: null}}}));
    until("the resource to go", || api::node()["status"]["allocatable"][&resource].is_null());
}
