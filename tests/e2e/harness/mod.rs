//! What the tests share: one real cluster, with the keelet under test as `node-a` and, on demand, as `node-b`.
//!
//! A test begins with a [`Space`]. Objects are written in YAML, and read as [`Value`]s.

pub mod agent;
pub mod api;
/// Go's gRPC gives a socket's path as the authority, which hyper alone would refuse.
#[path = "../../../src/transport/grpc_server/authority.rs"]
pub mod authority;
pub mod cri;
pub mod grpc;
pub mod guest;
mod reservation;
mod space;

use std::io::Write;
use std::process::{Command, Output, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

pub use reservation::await_idle_cpu;
pub use serde_json::{Value, json};
pub use space::*;

pub const NODE: &str = "node-a";
pub const NODE_IP: &str = "10.99.0.1";
pub const IMAGE: &str = "localhost:5000/busybox:1";
pub const MANIFESTS: &str = "/etc/kubernetes/manifests";
pub const KEELET: &str = env!("CARGO_BIN_EXE_keelet");

/// Only a failing test waits this long, so it allows for a busy machine and an emulated node.
pub const PATIENCE: Duration = Duration::from_secs(180);

pub fn yaml(text: &str) -> Value {
    let options = serde_saphyr::options! { legacy_octal_numbers: true, strict_booleans: true };
    let value: Value = serde_saphyr::from_str_with_options(text, options).unwrap_or_else(|error| panic!("{error}"));
    if value.is_null() { json!({}) } else { value }
}

/// Lays `over` on `base`. Mappings merge, and everything else is replaced.
pub fn merged(mut base: Value, over: Value) -> Value {
    let (Some(fields), Value::Object(new)) = (base.as_object_mut(), &over) else { return over };
    for (key, value) in new {
        let old = fields.remove(key).unwrap_or_default();
        fields.insert(key.clone(), merged(old, value.clone()));
    }
    base
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The condition of this type, of a pod or a Node.
pub fn condition<'a>(object: &'a Value, kind: &str) -> &'a Value {
    items(&object["status"]["conditions"]).iter().find(|found| found["type"] == kind).unwrap_or(&Value::Null)
}

pub fn holds(object: &Value, kind: &str) -> bool {
    condition(object, kind)["status"] == "True"
}

/// The status of a pod's first container.
pub fn main_status(pod: &Value) -> &Value {
    &pod["status"]["containerStatuses"][0]
}

#[track_caller]
pub fn wait_for<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < PATIENCE, "waited in vain for {what}");
        sleep((start.elapsed() / 10).clamp(Duration::from_millis(50), Duration::from_secs(1)));
    }
}

#[track_caller]
pub fn until(what: &str, mut check: impl FnMut() -> bool) {
    wait_for(what, || check().then_some(()));
}

#[track_caller]
pub fn stays(what: &str, seconds: u64, mut check: impl FnMut() -> bool) {
    let end = Instant::now() + Duration::from_secs(seconds);
    while Instant::now() < end {
        assert!(check(), "{what} did not last");
        sleep(Duration::from_millis(200));
    }
}

/// Runs a bash script in the project's directory, whatever comes of it.
pub fn attempt(script: &str, input: &[u8]) -> Output {
    assert!(std::fs::exists("/run/keelet-isolated").unwrap(), "these tests would change the machine; use ./dev test");
    let mut bash = Command::new("bash");
    bash.args(["-ec", script]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = bash.spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input));
        child.wait_with_output().unwrap()
    })
}

/// What a script prints, trimmed. It has to succeed.
#[track_caller]
pub fn sh(script: &str) -> String {
    let output = attempt(script, b"");
    assert!(output.status.success(), "{script}: {}: {}", output.status, String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim().into()
}

/// One word for a shell.
pub fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// The page at `host:port`, or nothing.
pub fn fetch(address: &str) -> String {
    sh(&format!("curl -s -m 3 http://{address} || true"))
}

/// The path of a file among the logs, which outlive the run.
pub fn log_path(name: &str) -> String {
    format!("{}/{name}.log", std::env::var("KEELET_LOGS").unwrap())
}

pub fn log_file(name: &str) -> std::fs::File {
    std::fs::File::options().create(true).append(true).open(log_path(name)).unwrap()
}

/// Runs `keelet explain`, and gives what it prints on either stream.
pub fn explain(arguments: &str) -> String {
    sh(&format!("{KEELET} explain {arguments} 2>&1 || true"))
}

/// For a test that makes a cluster of its own: starts that test again under `scripts/isolate`, where it runs `body`.
pub fn in_namespaces_of_its_own(body: fn()) {
    // A second cluster takes all the CPU that the guest leaves.
    nested(body, || reservation::Reservation::take(reservation::WHOLE_HOST, || {}));
}

/// The same, for a test that can wait until `node-a` has nothing left to do.
pub fn beside_the_last_tests(body: fn()) {
    nested(body, await_idle_cpu);
}

fn nested<T>(body: fn(), await_turn: fn() -> T) {
    if std::env::var_os("KEELET_NESTED").is_some() {
        return body();
    }
    let _turn = await_turn();
    let program = std::env::current_exe().unwrap();
    let thread = std::thread::current();
    let test = thread.name().unwrap();
    let settings = format!("KEELET_NESTED=1 KEELET_LOGS=$KEELET_LOGS/{}", test.replace("::", "-"));
    let report = sh(&format!("{settings} scripts/isolate {} --exact {test} --nocapture", program.display()));
    assert!(report.contains("1 passed"), "{report}");
}

/// Runs a script when it is dropped, also after a failed assertion.
pub struct Afterwards(pub String);

impl Drop for Afterwards {
    fn drop(&mut self) {
        attempt(&self.0, b"");
    }
}

/// Parts `node-a` from the API server. `verdict` is nftables': `drop`, or `reject with tcp reset`.
pub fn cut_off(verdict: &str) -> Afterwards {
    let rule = format!("type filter hook output priority 0; ip daddr {NODE_IP} tcp dport 6443 {verdict};");
    sh(&format!("nft 'table ip cut {{ chain out {{ {rule} }}; }}'"));
    Afterwards("nft delete table ip cut".into())
}
