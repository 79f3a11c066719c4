//! The flows that the kernel tracks.

use std::io;
use std::net::SocketAddr;

use rustix::io::Errno;
use rustix::net::netlink::NETFILTER;

use super::message::{Request, Value, number_of};
use super::{DUMP, Socket, unless};
use crate::IoContext;
use crate::network::ip_family::IpFamily;

const GET: u16 = 0x101;
const DELETE: u16 = 0x102;

const ORIGINAL: u16 = 1;
const REPLY: u16 = 2;
const STATUS: u16 = 3;
const ID: u16 = 12;
const ZONE: u16 = 18;
const FILTER: u16 = 25;
const STATUS_MASK: u16 = 26;

const SEEN_REPLY: u32 = 1 << 1;

const TUPLE_IP: u16 = 1;
const TUPLE_PROTOCOL: u16 = 2;
const PROTOCOL_NUMBER: u16 = 1;
const SOURCE_PORT: u16 = 2;
const DESTINATION_PORT: u16 = 3;

const FILTER_ORIGINAL: u16 = 1;
const BY_PROTOCOL: u32 = 1 << 3;
const BY_DESTINATION_PORT: u32 = 1 << 5;

#[derive(Clone, Copy, Debug)]
pub struct Flow {
    pub aimed_at: SocketAddr,
    pub answered_by: SocketAddr,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Among {
    Udp,
    UnansweredTcp,
}

impl Among {
    fn protocol(self) -> u8 {
        if self == Self::Udp { 17 } else { 6 }
    }
}

/// Deletes the flows for which `is_stale` holds, and counts them. With `port`, the kernel lists only those to it.
pub fn forget(family: IpFamily, among: Among, port: Option<u16>, is_stale: impl Fn(Flow) -> bool) -> io::Result<usize> {
    let socket = Socket::open(Some(NETFILTER)).on("open", "nfnetlink")?;
    let header = [number_of(family), 0, 0, 0];
    let mut query = Request::default();
    query.message(GET, DUMP, &header, |query| {
        query.nest(ORIGINAL, |tuple| {
            tuple.nest(TUPLE_PROTOCOL, |protocol| {
                protocol
                    .bytes(PROTOCOL_NUMBER, &[among.protocol()])
                    .bytes(DESTINATION_PORT, &port.unwrap_or(0).to_be_bytes())
            })
        });
        if among == Among::UnansweredTcp {
            query.be32(STATUS, 0).be32(STATUS_MASK, SEEN_REPLY);
        }
        query.nest(FILTER, |by| by.ne32(FILTER_ORIGINAL, BY_PROTOCOL | port.map_or(0, |_| BY_DESTINATION_PORT)))
    });

    let mut deletions = Vec::new();
    let listed = socket.ask(&query, |entry| {
        if flow(family, among, entry).is_some_and(&is_stale) {
            deletions.push_mut(Request::default()).message(DELETE, 0, &header, |deletion| {
                let identity = entry.items().filter(|(kind, _)| [ID, ZONE].contains(kind));
                deletion.nest(ORIGINAL, |tuple| tuple.verbatim(entry.get(ORIGINAL)));
                identity.fold(deletion, |deletion, (kind, value)| deletion.bytes(kind, value.0))
            });
        }
    });
    listed.on("list flows through the kernel module", "nf_conntrack_netlink")?;
    for deletion in &deletions {
        unless(&[Errno::NOENT], socket.tell(deletion)).on("delete", "a flow")?;
    }
    Ok(deletions.len())
}

/// Older kernels ignore the filters: by protocol before 5.8, and by status before 5.15.
fn flow(family: IpFamily, among: Among, entry: Value) -> Option<Flow> {
    let (source_ip, destination_ip) = family.pick((1, 2), (3, 4));
    let end = |direction, ip, port| {
        let tuple = entry.get(direction);
        SocketAddr::new(tuple.get(TUPLE_IP).get(ip).ip(family), tuple.get(TUPLE_PROTOCOL).get(port).be16())
    };
    let is_of_protocol = entry.get(ORIGINAL).get(TUPLE_PROTOCOL).get(PROTOCOL_NUMBER).0 == [among.protocol()];
    (is_of_protocol && (among == Among::Udp || entry.get(STATUS).be32() & SEEN_REPLY == 0)).then(|| Flow {
        aimed_at: end(ORIGINAL, destination_ip, DESTINATION_PORT),
        answered_by: end(REPLY, source_ip, SOURCE_PORT),
    })
}
