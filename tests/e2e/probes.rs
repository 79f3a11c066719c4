//! Probes and readiness gates.

use std::convert::Infallible;
use std::io::{BufRead, BufReader, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::SeqCst;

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
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let serving = Arc::new(AtomicU8::new(2));
    let listener = runtime.block_on(tokio::net::TcpListener::bind((NODE_IP, 0))).unwrap();
    let port = listener.local_addr().unwrap().port();
    let answer = serving.clone();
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

/// A pod whose readiness probe goes to this port of the node.
fn probing(port: u16, more: &str) -> String {
    format!("readinessProbe: {{httpGet: {{host: {NODE_IP}, port: {port}, {more}}}, {QUICK}}}")
}

#[test]
fn an_untidy_reply_passes_and_the_path_is_sent_as_written() {
    let ns = Space::new();
    let server = std::net::TcpListener::bind((NODE_IP, 0)).unwrap();
    ns.pod("p", &probing(server.local_addr().unwrap().port(), "path: /a/../b//c"));
    let head = format!("HTTP/1.1 200\r\nA : b\r\nC d: e\r\nF: g\r\n h\r\n{}\r\n", "Set-Cookie: a=b\r\n".repeat(500));
    let (requests, asked) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        for mut client in server.incoming().flatten() {
            // It answers without waiting for the request.
            client.write_all(head.as_bytes()).unwrap();
            let lines = BufReader::new(client).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            drop(requests.send(lines.collect::<Vec<_>>()));
        }
    });
    ns.ready("p");
    assert_eq!(asked.recv().unwrap()[0], "GET /a/../b//c HTTP/1.1");
}

#[test]
fn https_servers_that_go_talks_to_pass() {
    let ns = Space::new();
    let dir = sh("mktemp -d");
    let p521 = "ec -pkeyopt ec_paramgen_curve:P-521";
    let servers = [
        ("rsa:2048", "-tls1_2 -cipher ECDHE-RSA-AES128-SHA"),
        ("rsa:2048", "-tls1_2 -cipher ECDHE-RSA-AES256-SHA"),
        (p521, "-tls1_2 -cipher ECDHE-ECDSA-AES256-SHA"),
        (p521, "-tls1_3 -curves P-521"),
    ];
    for (port, (key, options)) in (18440..).zip(servers) {
        let server = sh(&format!(
            "cd {dir}; openssl req -x509 -nodes -subj /CN=app -newkey {key} -out {port}.crt -keyout {port}.key
             openssl s_server -www -accept {port} -cert {port}.crt -key {port}.key {options} &>/dev/null & echo $!"
        ));
        let _server = Afterwards(format!("kill {server}"));
        ns.run(&format!("p{port}"), &probing(port, "scheme: HTTPS"));
    }
    // This one ends its reply by closing, without TLS's closing alert.
    let listen = "OPENSSL-LISTEN:18450,fork,verify=0,cert=18440.crt,key=18440.key,shut-null";
    let reply = r"printf 'HTTP/1.0 200 OK\r\n\r\nok' >reply; echo 'cat reply; sleep 1; kill -KILL $SOCAT_PID' >answer";
    let server = sh(&format!("cd {dir}; {reply}; socat {listen} 'EXEC:sh answer' &>/dev/null & echo $!"));
    let _server = Afterwards(format!("kill {server}"));
    ns.run("abrupt", &probing(18450, "scheme: HTTPS"));
}

#[test]
fn a_gate_keeps_slow_commands_from_failing() {
    let ns = Space::alone();
    agent::restart("featureGates: {ExecProbeTimeout: false}", "");
    ns.run("p", "livenessProbe: {exec: {command: [sleep, '20']}, periodSeconds: 1, failureThreshold: 1}");
    ns.event("Unhealthy", "errored and resulted in unknown state");
    stays("the first run", 3, || main_status(&ns.get("pods", "p"))["restartCount"] == 0);
}

#[test]
fn a_container_that_answers_a_probes_kill_with_success_is_shown_running_again() {
    let ns = Space::new();
    let script = "[ ! -e /v/seen ] || touch /v/well; touch /v/seen; trap \"exit 0\" TERM; sleep 9999 & wait";
    let probe = format!("livenessProbe: {{exec: {{command: [test, -e, /v/well]}}, initialDelaySeconds: 3, {QUICK}}}");
    ns.pod(
        "p",
        &crate::storage::mounting("emptyDir: {}", script, &format!("{{{probe}, spec: {{restartPolicy: OnFailure}}}}")),
    );
    let pod = ns.wait("p", "the second run", |pod| main_status(pod)["restartCount"] == 1 && holds(pod, "Ready"));
    assert_eq!(main_status(&pod)["lastState"]["terminated"]["exitCode"], 0);
    assert_eq!(find_event(&ns.name, "FailedStatusUpdate", ""), None);
}
