//! Inputs and helpers that the property tests of the netlink codecs share.

use std::net::{IpAddr, SocketAddr};

use netlink_packet_core::NetlinkBuffer;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use super::message::{Attribute, Request};
use crate::network::ip_family::IpFamily;

pub fn config() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(12), failure_persistence: None, ..Default::default() }
}

/// A way to spoil a valid encoding.
#[derive(Clone, Debug)]
pub enum Damage {
    Overwrite(Vec<(Index, u8)>),
    Truncate(Index),
    Replace(Vec<u8>),
}

impl Damage {
    pub fn apply(&self, valid: &[u8]) -> Vec<u8> {
        let mut bytes = valid.to_vec();
        match self {
            Self::Replace(other) => bytes.clone_from(other),
            _ if valid.is_empty() => {}
            Self::Overwrite(edits) => edits.iter().for_each(|(at, byte)| bytes[at.index(valid.len())] = *byte),
            Self::Truncate(at) => bytes.truncate(at.index(valid.len())),
        }
        bytes
    }
}

pub fn damage() -> impl Strategy<Value = Damage> {
    // Small bytes are the likeliest to pass for a length or a type.
    let byte = || prop_oneof![0..16u8, any::<u8>()];
    prop_oneof![
        vec((any::<Index>(), byte()), 1..5).prop_map(Damage::Overwrite),
        any::<Index>().prop_map(Damage::Truncate),
        vec(byte(), 0..80).prop_map(Damage::Replace),
    ]
}

/// A family and two addresses of it.
pub fn addresses() -> impl Strategy<Value = (IpFamily, [SocketAddr; 2])> {
    any::<(bool, [([u8; 4], [u8; 16], u16); 2])>().prop_map(|(is_ipv4, parts)| {
        let family = if is_ipv4 { IpFamily::V4 } else { IpFamily::V6 };
        (family, parts.map(|(ipv4, ipv6, port)| SocketAddr::new(family.pick(IpAddr::from(ipv4), ipv6.into()), port)))
    })
}

/// Splits a netfilter request into the type and attributes of each message. Panics if a length is wrong.
pub fn messages(request: &Request) -> Vec<(u16, Attribute<'_>)> {
    let mut rest = &request.0[..];
    let mut all = Vec::new();
    while !rest.is_empty() {
        let message = NetlinkBuffer::new_checked(rest).unwrap();
        all.push((message.message_type(), Attribute(&message.payload()[4..])));
        rest = &rest[message.length() as usize..];
    }
    all
}
