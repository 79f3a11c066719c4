//! A gRPC client for Unix sockets.

use super::attempt;

/// A length-delimited field of a message: a string, or another message.
pub fn field(number: u8, content: impl AsRef<[u8]>) -> Vec<u8> {
    let mut bytes = vec![number << 3 | 2];
    prost::encode_length_delimiter(content.as_ref().len(), &mut bytes).unwrap();
    [&bytes, content.as_ref()].concat()
}

pub fn framed(message: &[u8]) -> Vec<u8> {
    [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat()
}

/// The answer's message, or the headers of a refusal. Like many clients, it gives the socket's path as the authority.
pub fn call(socket: &str, method: &str, message: &[u8]) -> Result<Vec<u8>, String> {
    call_as(socket, socket, method, message)
}

/// For servers that take no path as the authority.
pub fn call_as(authority: &str, socket: &str, method: &str, message: &[u8]) -> Result<Vec<u8>, String> {
    let curl = format!(
        "curl -sS -m 60 -D /dev/stderr --http2-prior-knowledge --unix-socket {socket} -H 'Host: {authority}' \
         --data-binary @- -H 'content-type: application/grpc' -H 'te: trailers' http://localhost/{method}"
    );
    let output = attempt(&format!("set -o pipefail; {{ {curl} 2>&1 >&3 | cat >&2; }} 3>&1"), &framed(message));
    let headers = String::from_utf8_lossy(&output.stderr).into_owned();
    if headers.contains("grpc-status: 0") { Ok(output.stdout[5..].into()) } else { Err(headers) }
}
