//! The WebSocket protocols that a 1.36 API server leaves to the node.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;

use tungstenite::{ClientRequestBuilder, Message, WebSocket};

use crate::harness::*;

const REMOTE_COMMAND: &str = "v5.channel.k8s.io";

/// It goes straight to the node, and socat adds the TLS.
fn open(route: &str, protocol: &str) -> WebSocket<UnixStream> {
    let (connection, far_end) = UnixStream::pair().unwrap();
    let node = format!(
        "OPENSSL:{NODE_IP}:10250,verify=0,cert=/etc/kubernetes/pki/admin.crt,key=/etc/kubernetes/pki/admin.key"
    );
    let mut socat = Command::new("socat").args(["FD:0", &node]).stdin(OwnedFd::from(far_end)).spawn().unwrap();
    std::thread::spawn(move || socat.wait());
    connection.set_read_timeout(Some(PATIENCE)).unwrap();
    let request = ClientRequestBuilder::new(format!("ws://{NODE}{route}").parse().unwrap());
    tungstenite::client(request.with_sub_protocol(protocol), connection).unwrap().0
}

fn exec(ns: &Space, streams: &str, script: &str) -> WebSocket<UnixStream> {
    let script: String = url::form_urlencoded::byte_serialize(script.as_bytes()).collect();
    open(&format!("/exec/{}/p/main?{streams}&command=sh&command=-c&command={script}", ns.name), REMOTE_COMMAND)
}

fn send(socket: &mut WebSocket<UnixStream>, channel: u8, bytes: &[u8]) {
    socket.send(Message::binary([&[channel], bytes].concat())).unwrap();
}

/// Returns the standard output, the standard error and the status.
fn read_to_end(mut socket: WebSocket<UnixStream>) -> (String, String, Value) {
    let mut channels = [const { String::new() }; 4];
    let close = loop {
        match socket.read().unwrap() {
            Message::Binary(bytes) => channels[usize::from(bytes[0])] += str::from_utf8(&bytes[1..]).unwrap(),
            Message::Close(frame) => break frame,
            _ => {}
        }
    };
    assert_eq!(close.map(|frame| u16::from(frame.code)), Some(1000), "kubectl would report an error");
    let [_, stdout, stderr, status] = channels;
    (stdout, stderr, status.parse().unwrap())
}

#[test]
fn exec_carries_input_to_its_end_both_outputs_and_the_exit_code() {
    let ns = Space::new();
    ns.run("p", "");
    let mut socket = exec(&ns, "input=1&output=1&error=1", "wc -c; echo oops >&2; exit 9");
    (0..10).for_each(|_| send(&mut socket, 0, &[b'x'; 30_000]));
    socket.send(Message::Ping("".into())).unwrap();
    send(&mut socket, 255, &[0]);
    let (stdout, stderr, status) = read_to_end(socket);
    assert_eq!([&*stdout, &stderr, text(&status["details"]["causes"][0]["message"])], ["300000\n", "oops\n", "9"]);

    let (stdout, _, status) = read_to_end(exec(&ns, "output=1", "yes | head -c 5000000"));
    assert_eq!((stdout.len(), text(&status["status"])), (5_000_000, "Success"));
}

#[test]
fn a_terminal_is_resized() {
    let ns = Space::new();
    ns.run("p", "");
    let mut socket =
        exec(&ns, "input=1&output=1&tty=1", "until [ \"$(stty size)\" = '30 99' ]; do sleep .1; done; tty");
    send(&mut socket, 4, br#"{"Width": 99, "Height": 30}"#);
    assert!(read_to_end(socket).0.contains("/dev/pts/"));
}

#[test]
fn attach_reaches_the_container() {
    let ns = Space::new();
    ns.run("p", "{run: read line; echo got $line; sleep 1, stdin: true, spec: {restartPolicy: Never}}");
    let mut socket = open(&format!("/attach/{}/p/main?input=1&output=1", ns.name), REMOTE_COMMAND);
    send(&mut socket, 0, b"hello\n");
    until("the echo", || ns.logs("p", "") == "got hello\n");
    assert_eq!(read_to_end(socket).2["status"], "Success");
}

#[test]
fn a_command_that_the_runtime_loses_is_no_success() {
    let ns = Space::alone();
    ns.run("p", "");
    let mut socket = exec(&ns, "output=1", "echo begun; sleep 999");
    while socket.read().unwrap().len() <= 1 {}
    cri::crash();
    assert_eq!(read_to_end(socket).2["status"], "Failure");
}

#[test]
fn a_tunnel_leads_to_the_runtimes_spdy_server() {
    let ns = Space::new();
    ns.run("p", "");
    let mut socket = open(&format!("/portForward/{}/p", ns.name), "SPDY/3.1+portforward.k8s.io");
    let spdy_ping = [0x80, 3, 0, 6, 0, 0, 0, 4, 0, 0, 0, 7];
    spdy_ping.chunks(5).for_each(|piece| socket.send(Message::binary(piece.to_vec())).unwrap());
    let mut answer = Vec::new();
    while answer.len() < spdy_ping.len() {
        answer.extend(socket.read().unwrap().into_data());
    }
    assert_eq!(answer, spdy_ping);
}
