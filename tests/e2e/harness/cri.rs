//! Going behind the agent's back, to the runtime.

use super::{Value, grpc, text};

/// Takes a container's status.
pub fn remove_container(status: &Value) {
    let id = grpc::field(1, text(&status["containerID"]).trim_start_matches("containerd://"));
    grpc::call("/run/containerd/containerd.sock", "runtime.v1.RuntimeService/RemoveContainer", &id).unwrap();
}
