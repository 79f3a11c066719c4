//! Runtimes that tell less than containerd: no verbose status, and so no process id.

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::{client, server};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::{UnixListener, UnixStream};

use crate::harness::*;
use crate::monitoring::sample;

const SOCKET: &str = "/run/terse.sock";

/// Passes each call on to containerd with `verbose` turned off, until it is dropped.
fn start_terse_runtime() -> tokio::runtime::Runtime {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    std::fs::remove_file(SOCKET).ok();
    let listener = runtime.block_on(async { UnixListener::bind(SOCKET).unwrap() });
    runtime.spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let http2 = server::conn::http2::Builder::new(TokioExecutor::new());
            tokio::spawn(http2.serve_connection(TokioIo::new(stream), hyper::service::service_fn(pass_on)));
        }
    });
    runtime
}

async fn pass_on(request: http::Request<Incoming>) -> hyper::Result<http::Response<Incoming>> {
    let (head, body) = request.into_parts();
    let mut message = body.collect().await?.to_bytes()[5..].to_vec();
    // Of two values of a field, the last counts.
    match head.uri.path().rsplit('/').next().unwrap() {
        "Status" => message.extend([1 << 3, 0]),
        "ContainerStatus" | "PodSandboxStatus" => message.extend([2 << 3, 0]),
        _ => {}
    }
    let stream = TokioIo::new(UnixStream::connect("/run/containerd/containerd.sock").await.unwrap());
    let (mut sender, connection) = client::conn::http2::handshake(TokioExecutor::new(), stream).await?;
    tokio::spawn(connection);
    sender.send_request(http::Request::from_parts(head, Full::new(Bytes::from(grpc::framed(&message))))).await
}

/// Returns the pod's part of the summary.
fn check_figures_and_exits(ns: &Space) -> Value {
    let pod = ns.run("p", &format!("run: head -c 20m /dev/zero >/dev/shm/f; {IDLE}"));
    let is_its_size = |bytes: Option<f64>| bytes.is_some_and(|bytes| (20e6..34e6).contains(&bytes));
    let figures = wait_for("the container's figures", || {
        let summary = api::from_node("/stats/summary");
        let pod = items(&summary["pods"]).iter().find(|pod| pod["podRef"]["namespace"] == ns.name)?;
        is_its_size(pod["containers"][0]["memory"]["workingSetBytes"].as_f64()).then(|| pod.clone())
    });
    let of_main = [&format!("namespace=\"{}\"", ns.name), "container=\"main\""];
    for page in ["/metrics/resource", "/metrics/cadvisor"].map(api::from_node) {
        assert!(is_its_size(sample(&page, "container_memory_working_set_bytes", &of_main)), "{page}");
        assert!(sample(&page, "container_cpu_usage_seconds_total", &of_main) > Some(0.0));
    }
    sh(&format!("kill -KILL {}", cri::pid_of(&pod)));
    ns.wait("p", "its restart", |pod| main_status(pod)["restartCount"] == 1 && holds(pod, "Ready"));
    assert_eq!(ns.output("once", "run: echo ran"), "ran");
    ns.remove("p");
    ns.remove("once");
    figures
}

#[test]
fn without_process_ids_figures_come_from_the_pods_cgroup() {
    let ns = Space::alone();
    let _runtime = start_terse_runtime();
    agent::restart(&format!("containerRuntimeEndpoint: unix://{SOCKET}"), "");
    assert_eq!(check_figures_and_exits(&ns)["network"]["name"], "eth0");
}

/// Without a cgroup for its pod, a container is as hard to find as one in a virtual machine.
#[test]
fn without_cgroups_figures_come_from_the_runtime() {
    let ns = Space::alone();
    let _runtime = start_terse_runtime();
    agent::restart(
        &format!("{{containerRuntimeEndpoint: 'unix://{SOCKET}', cgroupsPerQOS: false, enforceNodeAllocatable: []}}"),
        "",
    );
    assert!(check_figures_and_exits(&ns)["network"].is_null(), "the node's traffic is not the pod's");
}
