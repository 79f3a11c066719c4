//! Builds netlink requests and reads the attributes of replies, for the families that no crate covers.

use std::net::IpAddr;

use netlink_packet_core::{NLA_ALIGNTO, NLA_HEADER_SIZE, NLM_F_REQUEST, NetlinkBuffer, NlaBuffer, NlasIterator};

use crate::network::ip_family::IpFamily;

/// The size of `struct nlmsghdr`.
pub const HEADER_BYTES: usize = 16;

/// One or more messages that are sent in one datagram.
#[derive(Default)]
pub struct Request(pub(super) Vec<u8>);

impl Request {
    /// Appends a message, to which `fill` adds attributes. `header` is the fixed part that the message's family
    /// defines.
    pub fn message(
        &mut self,
        kind: u16,
        flags: u16,
        header: &[u8],
        fill: impl FnOnce(&mut Self) -> &mut Self,
    ) -> &mut Self {
        let start = self.0.len();
        self.0.extend([0; HEADER_BYTES].iter().chain(header));
        fill(self);
        let length = (self.0.len() - start) as u32;
        let mut message = NetlinkBuffer::new(&mut self.0[start..]);
        message.set_length(length);
        message.set_message_type(kind);
        message.set_flags(flags | NLM_F_REQUEST);
        self
    }

    pub fn bytes(&mut self, kind: u16, value: &[u8]) -> &mut Self {
        self.attribute(kind, |inner| inner.0.extend_from_slice(value))
    }

    /// Appends a string with a terminating NUL.
    pub fn text(&mut self, kind: u16, value: &str) -> &mut Self {
        self.attribute(kind, |inner| {
            inner.0.extend_from_slice(value.as_bytes());
            inner.0.push(0);
        })
    }

    /// Appends a number in network byte order, which most netfilter attributes use.
    pub fn be32(&mut self, kind: u16, value: u32) -> &mut Self {
        self.bytes(kind, &value.to_be_bytes())
    }

    /// Appends a number in the host's byte order.
    pub fn ne32(&mut self, kind: u16, value: u32) -> &mut Self {
        self.bytes(kind, &value.to_ne_bytes())
    }

    /// Appends attributes exactly as they were received.
    pub fn raw_attributes(&mut self, attributes: Attribute) -> &mut Self {
        self.0.extend_from_slice(attributes.0);
        self
    }

    /// Appends a nested attribute. Its content must stay below 64 KiB, because its length field has 16 bits.
    pub fn nest(&mut self, kind: u16, fill: impl FnOnce(&mut Self) -> &mut Self) -> &mut Self {
        let start = self.0.len();
        self.attribute(kind, |inner| _ = fill(inner));
        NlaBuffer::new(&mut self.0[start..]).set_nested_flag();
        self
    }

    fn attribute(&mut self, kind: u16, fill: impl FnOnce(&mut Self)) -> &mut Self {
        let start = self.0.len();
        self.0.extend_from_slice(&[0; NLA_HEADER_SIZE]);
        fill(self);
        let length = (self.0.len() - start) as u16;
        let mut attribute = NlaBuffer::new(&mut self.0[start..]);
        attribute.set_length(length);
        attribute.set_kind(kind);
        self.0.resize(self.0.len().next_multiple_of(NLA_ALIGNTO), 0);
        self
    }
}

/// The payload of an attribute, or the attributes of a message. A missing attribute reads as empty, and as the number
/// 0.
#[derive(Clone, Copy, Default)]
pub struct Attribute<'a>(pub &'a [u8]);

impl<'a> Attribute<'a> {
    /// The nested attributes with their types, up to the first one that is malformed.
    pub fn children(self) -> impl Iterator<Item = (u16, Self)> {
        NlasIterator::new(self.0).map_while(Result::ok).map(|attribute| {
            let end = usize::from(attribute.length());
            (attribute.kind(), Self(&attribute.into_inner()[NLA_HEADER_SIZE..end]))
        })
    }

    /// The first nested attribute of the wanted type.
    pub fn get(self, wanted: u16) -> Self {
        self.children().find(|(kind, _)| *kind == wanted).map(|(_, value)| value).unwrap_or_default()
    }

    /// The first `N` bytes, or zeros if the payload is shorter.
    pub fn array<const N: usize>(self) -> [u8; N] {
        self.0.first_chunk().copied().unwrap_or([0; N])
    }

    pub fn be16(self) -> u16 {
        u16::from_be_bytes(self.array())
    }

    pub fn ne16(self) -> u16 {
        u16::from_ne_bytes(self.array())
    }

    pub fn be32(self) -> u32 {
        u32::from_be_bytes(self.array())
    }

    pub fn ne32(self) -> u32 {
        u32::from_ne_bytes(self.array())
    }

    pub fn text(self) -> &'a str {
        str::from_utf8(self.0).unwrap_or_default().trim_end_matches('\0')
    }

    pub fn ip(self, family: IpFamily) -> IpAddr {
        family.pick(self.array::<4>().into(), self.array::<16>().into())
    }
}

/// The bytes of an address, in network order.
pub fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

/// `AF_INET` or `AF_INET6`. Netfilter numbers its families in the same way.
pub fn address_family(family: IpFamily) -> u8 {
    family.pick(2, 10)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::netlink::fuzz;

    #[test]
    fn attributes_are_padded_and_read_back_even_when_cut_short() {
        let mut request = Request::default();
        request.text(1, "abcd").nest(2, |inner| inner.be32(7, 9));
        assert_eq!(request.0.len(), 12 + 12);
        let whole = Attribute(&request.0);
        assert_eq!((whole.get(1).text(), whole.get(2).get(7).be32(), whole.get(3).be32()), ("abcd", 9, 0));
        for cut in 0..request.0.len() {
            assert_eq!(Attribute(&request.0[..cut]).get(2).get(7).be32(), 0);
        }
    }

    /// Checks that every nested attribute lies inside its parent, at every depth.
    fn assert_within_bounds(parent: Attribute) {
        let used: usize = parent.children().map(|(_, child)| NLA_HEADER_SIZE + child.0.len()).sum();
        assert!(used <= parent.0.len());
        parent.children().for_each(|(_, child)| assert_within_bounds(child));
    }

    proptest! {
        #![proptest_config(fuzz::config())]

        #[test]
        fn fuzz_attributes_round_trip_and_stay_in_bounds_when_damaged(
            written in vec((0..0x4000u16, vec(any::<u8>(), 0..20)), 0..8),
            damage in fuzz::damage(),
        ) {
            let mut request = Request::default();
            request.nest(1, |out| written.iter().fold(out, |out, (kind, value)| out.bytes(*kind, value)));
            let read = Attribute(&request.0).get(1).children().map(|(kind, value)| (kind, value.0.to_vec()));
            prop_assert_eq!(read.collect::<Vec<_>>(), written);
            prop_assert!(NlaBuffer::new(&request.0).nested_flag());
            assert_within_bounds(Attribute(&damage.apply(&request.0)));
        }
    }
}
