//! `node-b`: an emulated machine with Debian's kernel and systemd on cgroup v2. It boots for the first test that needs
//! it.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU16};
use std::sync::{Mutex, Once, PoisonError};
use std::time::Duration;

use super::{KEELET, PATIENCE, agent, api, log_file, log_path, merged, quoted, sh, until, wait_for, yaml};

pub const NAME: &str = "node-b";
pub const IP: &str = "10.97.0.2";
/// Where the guest finds the programs that run beside it.
pub const HOST_IP: &str = "10.97.0.1";
/// Upstream's. It is off the `PATH`, where the package's test must find none.
pub const KUBELET: &str = "/opt/kubelet";

static QEMU: Mutex<Option<Child>> = Mutex::new(None);
static IS_AS_USUAL: AtomicBool = AtomicBool::new(true);
static HAS_TWO_NUMA_NODES: AtomicBool = AtomicBool::new(false);

/// Each node has a socket of two cores with two threads. One thread of QEMU runs them all, to spare the other tests.
const TWO_NUMA_NODES: &str = "-accel tcg,thread=single -cpu qemu64,+rdrand,vendor=GenuineIntel \
    -smp sockets=2,cores=2,threads=2 \
    -object memory-backend-ram,id=m0,size=1G -numa node,memdev=m0,cpus=0-3 \
    -object memory-backend-ram,id=m1,size=1G -numa node,memdev=m1,cpus=4-7";

/// A program of the root that has QEMU, Ceph and tgt. Its `/run` is [`work_dir`].
pub fn tool(command_line: &str) -> Command {
    let mut command = Command::new("chroot");
    command.args(["/run/tools", "sh", "-ec", command_line]).stdin(Stdio::null());
    command
}

pub fn work_dir() -> String {
    format!("{}/guest", std::env::var("KEELET_SCRATCH").unwrap())
}

pub(super) fn ensure_booted() {
    static BOOTED: Once = Once::new();
    BOOTED.call_once(|| {
        sh(&format!("scripts/guest/prepare {KEELET}"));
        power_on();
    });
}

pub fn power_on() {
    let boot = boot();
    until("the guest's Node", || api::get(&api::node_path(NAME))["status"]["nodeInfo"]["bootID"] == boot);
    api::await_schedulable(NAME);
}

/// Returns the boot's id once the guest's shell answers.
pub fn boot() -> String {
    let machine = if HAS_TWO_NUMA_NODES.load(SeqCst) { TWO_NUMA_NODES } else { "-accel tcg -cpu qemu64,+rdrand" };
    // The guest's tests take longest, and on a fair share of a busy machine it would miss its own deadlines.
    let mut qemu = tool(&format!(
        "exec nice -n -15 qemu-system-x86_64 -nodefaults -display none -serial stdio -no-reboot \
         {machine} -m 2G -kernel /run/kernel -initrd /run/initrd.cpio \
         -drive file=/run/disk,format=raw,if=virtio,cache=unsafe \
         -netdev tap,id=link,ifname=tap0,script=no,downscript=no -device virtio-net-pci,netdev=link,romfile= \
         -append 'console=ttyS0 quiet rw panic=-1 mitigations=off net.ifnames=0 systemd.unit=node.target'"
    ));
    let child = qemu.stdout(log_file("guest-console")).stderr(log_file("guest-console")).spawn().unwrap();
    *QEMU.lock().unwrap_or_else(PoisonError::into_inner) = Some(child);
    wait_for("the guest's shell", || attempt("cat /proc/sys/kernel/random/boot_id").ok())
}

/// Pulls the plug, so what the guest has not written to its disk is lost.
pub fn power_off() {
    if let Some(mut qemu) = QEMU.lock().unwrap_or_else(PoisonError::into_inner).take() {
        qemu.kill().unwrap();
        qemu.wait().unwrap();
    }
}

/// Call this before the guest boots, so in a test that has a cluster of its own.
pub fn give_two_numa_nodes() {
    assert!(QEMU.lock().unwrap_or_else(PoisonError::into_inner).is_none());
    HAS_TWO_NUMA_NODES.store(true, SeqCst);
}

/// Returns the path of a socket beside the guest. Whoever listens there is a plugin in the guest's `plugins_registry`.
pub fn plugin_socket(name: &str) -> String {
    static PORT: AtomicU16 = AtomicU16::new(7000);
    let port = PORT.fetch_add(1, SeqCst);
    let socket = format!("/run/{name}.sock");
    sh(&format!("setsid socat TCP-LISTEN:{port},bind={HOST_IP},fork UNIX:{socket} </dev/null >/dev/null 2>&1 &"));
    let in_registry = format!("/var/lib/kubelet/plugins_registry/{name}.sock");
    run(&format!("systemd-run --unit=plugin-{port} socat UNIX-LISTEN:{in_registry},fork TCP:{HOST_IP}:{port}"));
    socket
}

/// A socket that is joined to the input and output of a command, which runs as root in the guest.
pub fn connect(command: &str) -> std::io::Result<TcpStream> {
    let address = SocketAddr::new(IP.parse().unwrap(), 23);
    let mut link = TcpStream::connect_timeout(&address, Duration::from_secs(5))?;
    link.set_read_timeout(Some(PATIENCE))?;
    // The shell reads ahead, so no input may follow before it has handed over.
    link.write_all(format!("exec bash -c {} 2>&1\n", quoted(&format!("echo; {command}"))).as_bytes())?;
    link.read_exact(&mut [0])?;
    Ok(link)
}

/// What a script prints on either stream, trimmed, as it succeeds or fails.
pub fn attempt(script: &str) -> Result<String, String> {
    let mut reply = Vec::new();
    let link = connect(&format!("(set -e; {script}\n) </dev/null; printf '\\n%s' $?"));
    link.and_then(|mut link| link.read_to_end(&mut reply)).map_err(|error| error.to_string())?;
    match String::from_utf8_lossy(&reply).rsplit_once('\n').unwrap_or_default() {
        (output, "0") => Ok(output.trim().into()),
        (output, code) => Err(format!("exit {code}: {output}")),
    }
}

#[track_caller]
pub fn run(script: &str) -> String {
    attempt(script).unwrap_or_else(|problem| panic!("in the guest, {script}: {problem}"))
}

pub fn write(path: &str, text: &str) {
    run(&format!("mkdir -p \"$(dirname {path})\"; printf %s {} >{path}", quoted(text)));
}

/// Restarts `agent.service` with changes to its configuration, and with more flags.
/// Needs [`super::Space::alone_in_guest`].
pub fn restart_agent(changes: &str, flags: &str) {
    restart_as("keelet", changes, flags);
}

/// The same, with `keelet` or [`KUBELET`] as the agent.
pub fn restart_as(program: &str, changes: &str, flags: &str) {
    IS_AS_USUAL.store(program == "keelet" && changes.is_empty() && flags.is_empty(), SeqCst);
    let config = merged(agent::config_with("{cgroupDriver: systemd, oomScoreAdj: -999}"), yaml(changes));
    write(agent::CONFIG, &config.to_string());
    write("/etc/default/agent", &format!("AGENT={program}\nFLAGS={}\n", quoted(flags)));
    run("systemctl restart agent");
    await_health();
}

/// Returns once systemd has started it again.
pub fn kill_agent() {
    let pid = || run("systemctl show -P MainPID agent");
    let before = pid();
    run(&format!("kill -KILL {before}"));
    until("a new agent", || ![before.as_str(), "0"].contains(&pid().as_str()));
    await_health();
}

pub fn await_health() {
    until("the guest's agent", || attempt("busybox wget -qO- 127.0.0.1:10248/healthz").is_ok());
}

pub(super) fn save_journal() {
    std::fs::write(log_path("guest-journal"), attempt("journalctl -o short-precise").unwrap_or_else(|why| why))
        .unwrap();
}

/// Undoes what a test has done to it.
pub(super) fn restore() {
    // Such a guest ends with its test.
    if HAS_TWO_NUMA_NODES.load(SeqCst) {
        return;
    }
    if QEMU.lock().unwrap_or_else(PoisonError::into_inner).is_none() {
        power_on();
    }
    if !IS_AS_USUAL.load(SeqCst) {
        restart_agent("", "");
    }
    await_health();
    api::await_schedulable(NAME);
}
