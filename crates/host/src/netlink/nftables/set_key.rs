//! Encodes and decodes the keys of set elements.

use std::net::{IpAddr, SocketAddr};

use crate::netlink::message::{Attribute, octets};
use crate::network::ip_family::IpFamily;

/// Encodes the key of a set element: an address, a protocol with a port, or both. Each field is padded to four bytes.
pub fn set_key(ip: Option<IpAddr>, service: Option<(u8, u16)>) -> Vec<u8> {
    let service = service.map(|(protocol, port)| [[protocol, 0], [0, 0], port.to_be_bytes(), [0, 0]]);
    ip.into_iter().flat_map(octets).chain(service.into_iter().flatten().flatten()).collect()
}

/// Decodes the protocol, address and port of a [`set_key`]. A key without an address gives the unspecified one.
pub fn parse_service_key(family: IpFamily, key: &[u8]) -> Option<(u8, SocketAddr)> {
    let (ip, &[protocol, _, _, _, high, low, _, _]) = key.split_last_chunk()?;
    let ip = if ip.is_empty() { family.unspecified() } else { Attribute(ip).ip(family) };
    Some((protocol, SocketAddr::new(ip, u16::from_be_bytes([high, low]))))
}
