//! Lists and deletes the kernel's conntrack entries, through ctnetlink.

use std::io;
use std::net::SocketAddr;

use netlink_packet_core::NLM_F_DUMP;
use netlink_sys::protocols::NETLINK_NETFILTER;
use rustix::io::Errno;

use super::message::{Attribute, Request, address_family};
use super::socket::{Socket, ignore_errors};
use crate::IoContext;
use crate::network::ip_family::IpFamily;

// Message types, attributes and flags are numbered as in `linux/netfilter/nfnetlink_conntrack.h`.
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

/// The addresses of a conntrack entry that show where it is translated to. They are equal if it is not translated.
#[derive(Clone, Copy, Debug)]
pub struct Flow {
    pub original_destination: SocketAddr,
    pub reply_source: SocketAddr,
}

/// The conntrack entries that a cleanup looks at.
#[derive(Clone, Copy, PartialEq)]
pub enum FlowKind {
    Udp,
    /// TCP entries that have seen no reply, which `conntrack -L` marks `[UNREPLIED]`.
    UnrepliedTcp,
}

impl FlowKind {
    fn protocol(self) -> u8 {
        if self == Self::Udp { libc::IPPROTO_UDP as u8 } else { libc::IPPROTO_TCP as u8 }
    }
}

/// Deletes the flows for which `is_stale` holds, and returns their number. With `port`, the kernel lists only the flows
/// to that port.
pub fn delete_flows(
    family: IpFamily,
    flow_kind: FlowKind,
    port: Option<u16>,
    is_stale: impl Fn(Flow) -> bool,
) -> io::Result<usize> {
    let socket = Socket::open(NETLINK_NETFILTER).on("open", "nfnetlink")?;
    let header = [address_family(family), 0, 0, 0];
    let mut query = Request::default();
    query.message(GET, NLM_F_DUMP, &header, |query| {
        query.nest(ORIGINAL, |tuple| {
            tuple.nest(TUPLE_PROTOCOL, |protocol| {
                protocol
                    .bytes(PROTOCOL_NUMBER, &[flow_kind.protocol()])
                    .bytes(DESTINATION_PORT, &port.unwrap_or(0).to_be_bytes())
            })
        });
        if flow_kind == FlowKind::UnrepliedTcp {
            query.be32(STATUS, 0).be32(STATUS_MASK, SEEN_REPLY);
        }
        query.nest(FILTER, |by| by.ne32(FILTER_ORIGINAL, BY_PROTOCOL | port.map_or(0, |_| BY_DESTINATION_PORT)))
    });

    let mut deletions = Vec::new();
    let listed = socket.query(&query, |entry| {
        if parse_flow(family, flow_kind, entry).is_some_and(&is_stale) {
            deletions.push(deletion_of(family, entry));
        }
    });
    listed.on("list flows through the kernel module", "nf_conntrack_netlink")?;
    for deletion in &deletions {
        ignore_errors(&[Errno::NOENT], socket.execute(deletion)).on("delete", "a flow")?;
    }
    Ok(deletions.len())
}

/// Names the entry by its id as well as its tuple, so that a new flow with the same tuple is spared.
fn deletion_of(family: IpFamily, entry: Attribute) -> Request {
    let mut request = Request::default();
    request.message(DELETE, 0, &[address_family(family), 0, 0, 0], |deletion| {
        let identity = entry.children().filter(|(kind, _)| [ID, ZONE].contains(kind));
        deletion.nest(ORIGINAL, |tuple| tuple.raw_attributes(entry.get(ORIGINAL)));
        identity.fold(deletion, |deletion, (kind, value)| deletion.bytes(kind, value.0))
    });
    request
}

/// Returns `None` for an entry of another kind. Old kernels list those too: they ignore the protocol filter before
/// Linux 5.8, and the status filter before 5.15.
fn parse_flow(family: IpFamily, flow_kind: FlowKind, entry: Attribute) -> Option<Flow> {
    let (source_ip, destination_ip) = family.pick((1, 2), (3, 4));
    let socket_address = |direction, ip, port| {
        let tuple = entry.get(direction);
        SocketAddr::new(tuple.get(TUPLE_IP).get(ip).ip(family), tuple.get(TUPLE_PROTOCOL).get(port).be16())
    };
    let is_of_protocol = entry.get(ORIGINAL).get(TUPLE_PROTOCOL).get(PROTOCOL_NUMBER).0 == [flow_kind.protocol()];
    (is_of_protocol && (flow_kind == FlowKind::Udp || entry.get(STATUS).be32() & SEEN_REPLY == 0)).then(|| Flow {
        original_destination: socket_address(ORIGINAL, destination_ip, DESTINATION_PORT),
        reply_source: socket_address(REPLY, source_ip, SOURCE_PORT),
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::netlink::fuzz;
    use crate::netlink::message::octets;

    /// Encodes an entry as the kernel lists it.
    fn entry(flow: Flow, protocol: u8, status: u32) -> Request {
        let (source_ip, destination_ip) = IpFamily::of(flow.original_destination.ip()).pick((1, 2), (3, 4));
        let mut entry = Request::default();
        for (direction, ip, port, address) in [
            (ORIGINAL, destination_ip, DESTINATION_PORT, flow.original_destination),
            (REPLY, source_ip, SOURCE_PORT, flow.reply_source),
        ] {
            entry.nest(direction, |tuple| {
                tuple.nest(TUPLE_IP, |out| out.bytes(ip, &octets(address.ip())));
                tuple.nest(TUPLE_PROTOCOL, |out| {
                    out.bytes(PROTOCOL_NUMBER, &[protocol]).bytes(port, &address.port().to_be_bytes())
                })
            });
        }
        entry.be32(STATUS, status).be32(ID, 7).bytes(ZONE, &[0, 3]);
        entry
    }

    proptest! {
        #![proptest_config(fuzz::config())]

        #[test]
        fn fuzz_only_entries_of_the_wanted_kind_are_read_and_each_is_deleted_by_its_identity(
            (family, [original_destination, reply_source]) in fuzz::addresses(),
            protocol in prop::sample::select(vec![6u8, 17, 132]),
            status: u32,
            damage in fuzz::damage(),
        ) {
            let entry = entry(Flow { original_destination, reply_source }, protocol, status);
            let damaged = damage.apply(&entry.0);
            for (flow_kind, is_wanted) in [(FlowKind::Udp, protocol == 17), (FlowKind::UnrepliedTcp, protocol == 6 && status & 2 == 0)] {
                let read = parse_flow(family, flow_kind, Attribute(&entry.0)).map(|flow| (flow.original_destination, flow.reply_source));
                prop_assert_eq!(read, is_wanted.then_some((original_destination, reply_source)));
                prop_assert!(parse_flow(family, flow_kind, Attribute(&damaged)).is_none_or(|flow| family.has(flow.original_destination.ip())));
            }

            let deletion = deletion_of(family, Attribute(&entry.0));
            let (_, attributes) = fuzz::messages(&deletion)[0];
            for kind in [ORIGINAL, ID, ZONE] {
                prop_assert_eq!(attributes.get(kind).0, Attribute(&entry.0).get(kind).0);
            }
        }
    }
}
