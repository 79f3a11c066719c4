//! The API server, as an administrator sees it.

use std::sync::LazyLock;
use std::time::Duration;

use super::{NODE, Value, holds, items, json, until};

static CLIENT: LazyLock<ureq::Agent> = LazyLock::new(|| {
    let config = ureq::Agent::config_builder().http_status_as_error(false);
    config.timeout_global(Some(Duration::from_secs(90))).build().into()
});

/// The status and the body, or 0 and the error. `path` may also be a whole URL.
pub fn call(method: &str, path: &str, body: &Value) -> (u16, String) {
    let format = if method == "PATCH" { "application/strategic-merge-patch+json" } else { "application/json" };
    let url = if path.starts_with('/') { format!("http://127.0.0.1:8001{path}") } else { path.into() };
    let request = http::Request::builder().method(method).uri(url).header("Content-Type", format);
    let request = request.body(if body.is_null() { String::new() } else { body.to_string() }).unwrap();
    let reply =
        CLIENT.run(request).and_then(|mut reply| Ok((reply.status().as_u16(), reply.body_mut().read_to_vec()?)));
    reply.map_or_else(|error| (0, error.to_string()), |(code, body)| (code, String::from_utf8_lossy(&body).into()))
}

#[track_caller]
fn expect(method: &str, path: &str, body: &Value) -> Value {
    let (code, reply) = call(method, path, body);
    assert!((200..300).contains(&code), "{method} {path}: {code} {reply}");
    reply.parse().unwrap_or_else(|_| reply.into())
}

/// JSON, else a string. Null if there is no such thing.
pub fn get(path: &str) -> Value {
    match call("GET", path, &Value::Null) {
        (200, body) => body.parse().unwrap_or_else(|_| body.into()),
        _ => Value::Null,
    }
}

#[track_caller]
pub fn create(collection: &str, object: &Value) -> Value {
    expect("POST", collection, object)
}

#[track_caller]
pub fn patch(path: &str, change: &Value) -> Value {
    expect("PATCH", path, change)
}

#[track_caller]
pub fn delete(path: &str) {
    expect("DELETE", path, &Value::Null);
}

pub fn node_path(name: &str) -> String {
    format!("/api/v1/nodes/{name}")
}

pub fn node() -> Value {
    get(&node_path(NODE))
}

/// A route of `node-a`'s HTTPS API.
pub fn from_node(route: &str) -> Value {
    get(&format!("{}/proxy{route}", node_path(NODE)))
}

pub fn await_schedulable(name: &str) {
    until(&format!("{name} to take pods"), || {
        let node = get(&node_path(name));
        holds(&node, "Ready") && items(&node["spec"]["taints"]).is_empty()
    });
}

/// Waits until the pods of earlier tests have gone.
pub fn await_empty(node: &str) {
    until("an empty node", || get(&format!("/api/v1/pods?fieldSelector=spec.nodeName={node}"))["items"] == json!([]));
}
