//! Probes and readiness gates.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

use http_body_util::{BodyExt, Full};
use hyper_util::rt::{TokioExecutor, TokioIo};

use crate::harness::*;

const QUICK: &str = "periodSeconds: 1, timeoutSeconds: 9, failureThreshold: 1";

#[test]
fn readiness_follows_the_probe() {
    let ns = Space::new();
    let actions =
        [("exec", "exec: {command: [test, -e, /tmp/index.html]}"), ("http", "httpGet: {port: web, path: /index.html}")];
    for (name, action) in actions {
        let port = "ports: [{name: web, containerPort: 8080}]";
        ns.run(name, &format!("{{run: '{WEB}', {port}, readinessProbe: {{{action}, {QUICK}}}}}"));
        ns.exec(name, "rm /tmp/index.html");
        ns.wait(name, "unready", |pod| condition(pod, "Ready")["reason"] == "ContainersNotReady");
        ns.exec(name, "touch /tmp/index.html");
        assert_eq!(main_status(&ns.ready(name))["restartCount"], 0);
    }
    ns.event("Unhealthy", "Readiness probe failed: HTTP probe failed with statuscode: 404");
}

#[test]
fn a_grpc_probe_reads_the_serving_status() {
    let ns = Space::new();
    let (runtime, serving) = (tokio::runtime::Runtime::new().unwrap(), Arc::new(AtomicU8::new(2)));
    let listener = runtime.block_on(tokio::net::TcpListener::bind((NODE_IP, 0))).unwrap();
    let (port, answer) = (listener.local_addr().unwrap().port(), serving.clone());
    let health = hyper::service::service_fn(move |request: http::Request<_>| {
        assert_eq!(request.uri().path(), "/grpc.health.v1.Health/Check");
        let trailers = http::HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
        let frame = Full::<bytes::Bytes>::from(vec![0, 0, 0, 0, 2, 0x08, answer.load(SeqCst)]);
        let body = frame.with_trailers(std::future::ready(Some(Ok::<_, Infallible>(trailers))));
        std::future::ready(http::Response::builder().header("content-type", "application/grpc").body(body))
    });
    runtime.spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
            tokio::spawn(server.serve_connection(TokioIo::new(stream), health.clone()));
        }
    });
    ns.pod("p", &format!("{{readinessProbe: {{grpc: {{port: {port}}}, {QUICK}}}, spec: {{hostNetwork: true}}}}"));
    ns.event("Unhealthy", "NOT_SERVING");
    serving.store(1, SeqCst);
    ns.ready("p");
}

#[test]
fn a_first_probe_does_not_wait_for_its_period() {
    Space::new().run("p", "readinessProbe: {exec: {command: ['true']}, periodSeconds: 3600, timeoutSeconds: 60}");
}

#[test]
fn a_liveness_probe_that_times_out_restarts_the_container() {
    let ns = Space::new();
    ns.pod("p", "livenessProbe: {exec: {command: [sleep, '20']}, periodSeconds: 1, failureThreshold: 1}");
    ns.wait("p", "a restart", |pod| main_status(pod)["restartCount"].as_u64() > Some(0));
    ns.event("Killing", "failed liveness probe, will be restarted");
}

#[test]
fn a_startup_probe_holds_liveness_back() {
    let ns = Space::new();
    let startup = "startupProbe: {tcpSocket: {port: 8080}, periodSeconds: 1, failureThreshold: 99}";
    let pod = ns.run(
        "p",
        &format!("{{run: 'sleep 4; {WEB}', {startup}, livenessProbe: {{tcpSocket: {{port: 8080}}, {QUICK}}}}}"),
    );
    assert_eq!(main_status(&pod)["restartCount"], 0);
    assert_eq!(fetch(&format!("{}:8080", text(&pod["status"]["podIP"]))), "p");
}

#[test]
fn a_readiness_gate_holds_the_pod_back() {
    let ns = Space::new();
    ns.pod("p", "spec: {readinessGates: [{conditionType: test.example/gate}]}");
    ns.wait("p", "the gate", |pod| condition(pod, "Ready")["reason"] == "ReadinessGatesNotReady");
    ns.patch("pods", "p/status", "status: {conditions: [{type: test.example/gate, status: 'True'}]}");
    assert!(holds(&ns.ready("p"), "test.example/gate"));
}
