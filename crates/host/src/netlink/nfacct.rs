//! The kernel's named packet counters, which iptables rules add to with `-m nfacct`. They outlast the rules and keelet.

use std::io;

use netlink_packet_core::NLM_F_CREATE;
use netlink_sys::protocols::NETLINK_NETFILTER;
use rustix::io::Errno;

use super::message::Request;
use super::socket::{Socket, ignore_errors};
use crate::IoContext;

// Message types and attributes are numbered as in `linux/netfilter/nfnetlink_acct.h`.
const NEW: u16 = 0x700;
const GET: u16 = 0x701;
const NAME: u16 = 1;
const PACKETS: u16 = 2;

/// Creates a counter. One that exists keeps its count.
pub fn ensure(name: &str) -> io::Result<()> {
    let socket = Socket::open(NETLINK_NETFILTER).on("open", "nfnetlink")?;
    ignore_errors(&[Errno::BUSY], socket.execute(&request(NEW, NLM_F_CREATE, name))).on("create the counter", name)
}

pub fn packets(name: &str) -> io::Result<u64> {
    let socket = Socket::open(NETLINK_NETFILTER).on("open", "nfnetlink")?;
    let mut packets = 0;
    let read =
        socket.query(&request(GET, 0, name), |counter| packets = u64::from_be_bytes(counter.get(PACKETS).array()));
    read.on("read the counter", name).map(|()| packets)
}

fn request(kind: u16, flags: u16, name: &str) -> Request {
    let mut request = Request::default();
    request.message(kind, flags, &[0; 4], |message| message.text(NAME, name));
    request
}
