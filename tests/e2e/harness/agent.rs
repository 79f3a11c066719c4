//! The keelet of `node-a`. Like systemd, the harness starts it again when it ends.

use std::fs;
use std::process::Command;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32};
use std::sync::{Mutex, Once, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};

use super::{KEELET, NODE, Value, api, log_file, log_path, merged, sh, until, yaml};

pub const CONFIG: &str = "/var/lib/kubelet/config.yaml";
pub const IN_CLUSTER: &str = "--kubeconfig=/etc/kubernetes/kubelet.conf";

static SUPERVISOR: Mutex<Option<JoinHandle<()>>> = Mutex::new(None);
static PID: AtomicI32 = AtomicI32::new(0);
static IS_WANTED: AtomicBool = AtomicBool::new(false);
static IS_AS_USUAL: AtomicBool = AtomicBool::new(false);

/// Starts the cluster around `node-a`, once.
pub(super) fn ensure_cluster() {
    static UP: Once = Once::new();
    UP.call_once(|| {
        sh("scripts/cluster");
        restore();
    });
}

/// The usual configuration with this YAML laid over it.
pub fn config_with(changes: &str) -> Value {
    merged(yaml(&fs::read_to_string("scripts/kubelet.yaml").unwrap()), yaml(changes))
}

/// Restarts it with changes to its configuration, and with more flags. Needs [`super::Space::alone`].
pub fn restart(changes: &str, flags: &str) {
    stop(Signal::TERM);
    start(changes, flags);
}

pub fn start(changes: &str, flags: &str) {
    launch(changes, &format!("{KEELET} --config={CONFIG} {IN_CLUSTER} --proxy-config=scripts/proxy.yaml {flags}"));
    await_health();
}

/// Runs this very command line, and does not wait for its health.
pub fn launch(changes: &str, command_line: &str) {
    let mut supervisor = SUPERVISOR.lock().unwrap_or_else(PoisonError::into_inner);
    assert!(supervisor.is_none(), "the agent already runs");
    fs::write(CONFIG, config_with(changes).to_string()).unwrap();
    IS_WANTED.store(true, SeqCst);
    let mut command = Command::new("bash");
    command.args(["-c", &format!("exec {command_line}")]).stdout(log_file("keelet")).stderr(log_file("keelet"));
    *supervisor = Some(thread::spawn(move || {
        while IS_WANTED.load(SeqCst) {
            let mut child = command.spawn().unwrap();
            PID.store(child.id().cast_signed(), SeqCst);
            child.wait().unwrap();
            PID.store(0, SeqCst);
            thread::sleep(Duration::from_millis(if IS_WANTED.load(SeqCst) { 500 } else { 0 }));
        }
    }));
}

pub fn await_health() {
    until("a healthy agent", || api::get("http://127.0.0.1:10248/healthz") == "ok");
}

/// 0 between two lives.
pub fn pid() -> i32 {
    PID.load(SeqCst)
}

pub fn send(signal: Signal) {
    Pid::from_raw(pid()).map(|pid| kill_process(pid, signal));
}

pub fn stop(signal: Signal) {
    IS_AS_USUAL.store(false, SeqCst);
    IS_WANTED.store(false, SeqCst);
    let supervisor = SUPERVISOR.lock().unwrap_or_else(PoisonError::into_inner).take();
    until("the agent's end", || {
        send(signal);
        supervisor.as_ref().is_none_or(JoinHandle::is_finished)
    });
}

/// All that it has logged in this run of the tests.
pub fn log() -> String {
    String::from_utf8_lossy(&fs::read(log_path("keelet")).unwrap()).into()
}

/// Undoes what a test has done to it.
pub fn restore() {
    if !IS_AS_USUAL.load(SeqCst) {
        restart("", "");
        IS_AS_USUAL.store(true, SeqCst);
    }
    api::await_schedulable(NODE);
}
