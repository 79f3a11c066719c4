//! Going behind the agent's back, to the runtime.

use std::collections::BTreeMap;

use super::{Afterwards, Value, api, attempt, grpc, main_status, sh, text, until};

/// Takes a container's status.
pub fn remove_container(status: &Value) {
    let id = grpc::field(1, text(&status["containerID"]).trim_start_matches("containerd://"));
    grpc::call_as("localhost", "/run/containerd/containerd.sock", "runtime.v1.RuntimeService/RemoveContainer", &id)
        .unwrap();
}

/// The pid of each running container and sandbox of a namespace, by its id.
pub fn processes(namespace: &str) -> BTreeMap<String, String> {
    let own = sh(&format!("ctr -n k8s.io containers ls -q 'labels.\"io.kubernetes.pod.namespace\"=={namespace}'"));
    let running = sh("ctr -n k8s.io tasks ls | awk '$3 == \"RUNNING\" { print $1, $2 }'");
    let running = running.lines().filter_map(|line| line.split_once(' '));
    running.filter(|(id, _)| own.contains(id)).map(|(id, pid)| (id.into(), pid.into())).collect()
}

/// The pid of a pod's first container.
pub fn pid_of(pod: &Value) -> String {
    let id = text(&main_status(pod)["containerID"]).trim_start_matches("containerd://");
    processes(text(&pod["metadata"]["namespace"])).remove(id).unwrap()
}

/// Stops a pod's shim, so that the runtime's calls about that pod hang.
pub fn freeze_shim(pod: &Value) -> Afterwards {
    let shim = sh(&format!("ps -o ppid= -p {}", pid_of(pod)));
    sh(&format!("kill -STOP {shim}"));
    Afterwards(format!("kill -CONT {shim}"))
}

/// Kills the runtime, and starts it again. Containers go on running.
pub fn crash() {
    // It is not found by name, because its children have that too until they become their programs.
    sh("pid=$(cat /run/containerd.pid); kill -KILL $pid; tail --pid=$pid -s.05 -f /dev/null");
    sh("scripts/cluster runtime");
    until("the runtime", || attempt("ctr version", b"").status.success());
}

/// The version of containerd on `node-a`, such as `2.1.9`.
pub fn containerd_version() -> String {
    let node = api::node();
    text(&node["status"]["nodeInfo"]["containerRuntimeVersion"]).trim_start_matches("containerd://").into()
}
