//! Writing and reading netlink's messages and their attributes.

use std::net::IpAddr;

use crate::network::ip_family::IpFamily;

pub const HEADER_BYTES: usize = 16;
const REQUEST: u16 = 1;
const NESTED: u16 = 0x8000;
const KIND_MASK: u16 = 0x3fff;

/// One or more messages, to be sent together.
#[derive(Default)]
pub struct Request(pub(super) Vec<u8>);

impl Request {
    /// Begins a message, to which `fill` adds attributes. `header` is the fixed part that its family defines.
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
        self.0[start..start + 4].copy_from_slice(&length.to_ne_bytes());
        self.0[start + 4..start + 6].copy_from_slice(&kind.to_ne_bytes());
        self.0[start + 6..start + 8].copy_from_slice(&(flags | REQUEST).to_ne_bytes());
        self
    }

    pub fn bytes(&mut self, kind: u16, value: &[u8]) -> &mut Self {
        self.attribute(kind, |inner| inner.0.extend_from_slice(value))
    }

    pub fn text(&mut self, kind: u16, value: &str) -> &mut Self {
        self.attribute(kind, |inner| {
            inner.0.extend_from_slice(value.as_bytes());
            inner.0.push(0);
        })
    }

    /// A number in network order, as netfilter wants most.
    pub fn be32(&mut self, kind: u16, value: u32) -> &mut Self {
        self.bytes(kind, &value.to_be_bytes())
    }

    /// A number in the host's order.
    pub fn ne32(&mut self, kind: u16, value: u32) -> &mut Self {
        self.bytes(kind, &value.to_ne_bytes())
    }

    /// Attributes as they were received.
    pub fn verbatim(&mut self, attributes: Value) -> &mut Self {
        self.0.extend_from_slice(attributes.0);
        self
    }

    /// Its content must stay below 64 KiB.
    pub fn nest(&mut self, kind: u16, fill: impl FnOnce(&mut Self) -> &mut Self) -> &mut Self {
        self.attribute(kind | NESTED, |inner| _ = fill(inner))
    }

    fn attribute(&mut self, kind: u16, fill: impl FnOnce(&mut Self)) -> &mut Self {
        let start = self.0.len();
        self.0.extend_from_slice(&[0, 0]);
        self.0.extend_from_slice(&kind.to_ne_bytes());
        fill(self);
        let length = (self.0.len() - start) as u16;
        self.0[start..start + 2].copy_from_slice(&length.to_ne_bytes());
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }
}

/// An attribute's content. One that is missing reads as empty, and a number in it as 0.
#[derive(Clone, Copy, Default)]
pub struct Value<'a>(pub &'a [u8]);

impl<'a> Value<'a> {
    /// The attributes nested in it, with their kinds.
    pub fn items(self) -> impl Iterator<Item = (u16, Self)> {
        let mut rest = self.0;
        std::iter::from_fn(move || {
            let [a, b, c, d] = *rest.first_chunk()?;
            let length = usize::from(u16::from_ne_bytes([a, b]));
            let value = Self(rest.get(4..length)?);
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            Some((u16::from_ne_bytes([c, d]) & KIND_MASK, value))
        })
    }

    pub fn get(self, wanted: u16) -> Self {
        self.items().find(|(kind, _)| *kind == wanted).map(|(_, value)| value).unwrap_or_default()
    }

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

pub fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

/// `AF_INET` or `AF_INET6`, which are netfilter's numbers too.
pub fn number_of(family: IpFamily) -> u8 {
    family.pick(2, 10)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attributes_are_padded_and_read_back_even_when_cut_short() {
        let mut request = Request::default();
        request.text(1, "abcd").nest(2, |inner| inner.be32(7, 9));
        assert_eq!(request.0.len(), 12 + 12);
        let whole = Value(&request.0);
        assert_eq!((whole.get(1).text(), whole.get(2).get(7).be32(), whole.get(3).be32()), ("abcd", 9, 0));
        for cut in 0..request.0.len() {
            assert_eq!(Value(&request.0[..cut]).get(2).get(7).be32(), 0);
        }
    }
}
