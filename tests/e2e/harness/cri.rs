//! Going behind the agent's back, to the runtime.

use super::{Value, attempt, text};

/// Takes a container's status.
pub fn remove_container(status: &Value) {
    let id = text(&status["containerID"]).trim_start_matches("containerd://");
    // A gRPC frame whose message has the id as field 1.
    let frame = [&[0, 0, 0, 0, id.len() as u8 + 2, 0x0a, id.len() as u8], id.as_bytes()].concat();
    let call = "curl -sS -D- --http2-prior-knowledge --unix-socket /run/containerd/containerd.sock --data-binary @- \
                -H 'content-type: application/grpc' -H 'te: trailers' http://cri/runtime.v1.RuntimeService/RemoveContainer";
    let reply = String::from_utf8_lossy(&attempt(call, &frame).stdout).into_owned();
    assert!(reply.contains("grpc-status: 0"), "{reply}");
}
