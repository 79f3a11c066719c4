//! Rules, and the kernel's expressions that they compile to.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use super::attribute::{DATA_VALUE, DATA_VERDICT, LIST_ITEM};
use super::transaction::ANONYMOUS_NAME;
use crate::netlink::message::{Request, Value, number_of, octets};
use crate::network::ip_family::IpFamily;

/// A packet takes the steps in order, until a test fails.
pub type Rule = Vec<Step>;

#[derive(Clone, Debug, PartialEq, Hash)]
pub enum Step {
    Within(Field, IpNet),
    Outside(Field, IpNet),
    /// The address is one of this machine's.
    IsLocal(Field),
    InSet(Field, String),
    /// The name of the interface that it came in by is this one, or with `is_prefix` begins so.
    CameBy {
        name: String,
        is_prefix: bool,
        holds: bool,
    },
    Carries(u8),
    IsNew,
    Unmarked(u32),
    OneIn(u32),
    /// Follows the verdict that a map has for the packet.
    Dispatch(&'static [Field], &'static str),
    GotoAnyOf(Vec<String>),
    /// Keeps the source address in a set for so many seconds.
    Remember(String, u32),
    SetMark(u32),
    ClearMark(u32),
    Masquerade,
    Dnat(SocketAddr),
    Reject,
    Then(Verdict),
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub enum Field {
    Source,
    Destination,
    Protocol,
    DestinationPort,
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub enum Verdict {
    Drop,
    Return,
    Jump(String),
    Goto(String),
    Other(i32),
}

const VERDICT_REGISTER: u32 = 0;
/// The first of the registers of four bytes. Longer values run on into the next.
const REGISTER: u32 = 8;
const META_MARK: u32 = 3;
const META_INPUT_NAME: u32 = 6;
const META_PROTOCOL: u32 = 16;
const STATE_NEW: u32 = 8;
const ROUTE_LOCAL: u32 = 2;
const FULLY_RANDOM: u32 = 0x10;
/// A kind of note on a rule that `nft` does not know, and so neither shows nor writes.
const DIGEST_NOTE: u8 = b'k';

/// Is stored with the rule, so that a table can be checked without decompiling it.
pub fn digest(rule: &Rule) -> u64 {
    let mut hasher = DefaultHasher::new();
    rule.hash(&mut hasher);
    hasher.finish()
}

pub(super) fn notes(rule: &Rule) -> Vec<u8> {
    [&[DIGEST_NOTE, 8][..], &digest(rule).to_be_bytes()].concat()
}

pub(super) fn digest_in(notes: Value) -> u64 {
    notes.0.strip_prefix(&[DIGEST_NOTE, 8]).map_or(0, |digest| u64::from_be_bytes(Value(digest).array()))
}

/// The key of a set: an address, a protocol with a port, or both.
pub fn key(ip: Option<IpAddr>, service: Option<(u8, u16)>) -> Vec<u8> {
    let service = service.map(|(protocol, port)| [[protocol, 0], [0, 0], port.to_be_bytes(), [0, 0]]);
    ip.into_iter().flat_map(octets).chain(service.into_iter().flatten().flatten()).collect()
}

/// The protocol, address and port in a [`key`]. Without an address, it has the unspecified one.
pub fn service_in(family: IpFamily, key: &[u8]) -> Option<(u8, SocketAddr)> {
    let (ip, &[protocol, _, _, _, high, low, _, _]) = key.split_last_chunk()?;
    let ip = if ip.is_empty() { family.unspecified() } else { Value(ip).ip(family) };
    Some((protocol, SocketAddr::new(ip, u16::from_be_bytes([high, low]))))
}

pub(super) fn milliseconds(seconds: u32) -> [u8; 8] {
    (u64::from(seconds) * 1000).to_be_bytes()
}

impl Field {
    pub(super) fn length(self, family: IpFamily) -> u32 {
        match self {
            Self::Source | Self::Destination => family.pick(4, 16),
            Self::Protocol => 1,
            Self::DestinationPort => 2,
        }
    }

    /// What `nft` calls its type, to list a set by.
    pub(super) fn type_number(self, family: IpFamily) -> u32 {
        match self {
            Self::Source | Self::Destination => family.pick(7, 8),
            Self::Protocol => 12,
            Self::DestinationPort => 13,
        }
    }
}

impl Verdict {
    pub(super) fn write<'a>(&self, data: &'a mut Request) -> &'a mut Request {
        let (code, chain) = match self {
            Self::Drop => (0, None),
            Self::Jump(chain) => (-3, Some(chain)),
            Self::Goto(chain) => (-4, Some(chain)),
            Self::Return => (-5, None),
            Self::Other(code) => (*code, None),
        };
        data.nest(DATA_VERDICT, |out| {
            chain.iter().fold(out.be32(1, code.cast_unsigned()), |out, name| out.text(2, name))
        })
    }

    pub(super) fn read(verdict: Value) -> Option<Self> {
        let chain = verdict.get(2).text().into();
        (!verdict.0.is_empty()).then(|| match verdict.get(1).be32().cast_signed() {
            0 => Self::Drop,
            -3 => Self::Jump(chain),
            -4 => Self::Goto(chain),
            -5 => Self::Return,
            code => Self::Other(code),
        })
    }
}

impl Step {
    /// `latest_set` is the number of the anonymous map that was made for this step, if it needs one.
    pub(super) fn write<'a>(&self, out: &'a mut Request, family: IpFamily, latest_set: u32) -> &'a mut Request {
        let mut code = Code { out, family };
        match self {
            Self::Within(field, range) | Self::Outside(field, range) => {
                code.load(*field, REGISTER);
                if range.prefix_len() < range.max_prefix_len() {
                    code.mask(&octets(range.netmask()), &octets(family.unspecified()));
                }
                code.compare(matches!(self, Self::Within(..)), &octets(range.network()))
            }
            Self::IsLocal(field) => code.route_type(*field).compare(true, &ROUTE_LOCAL.to_ne_bytes()),
            Self::InSet(field, set) => {
                code.load(*field, REGISTER).add("lookup", |out| out.text(1, set).be32(2, REGISTER))
            }
            Self::CameBy { name, is_prefix, holds } => {
                let mut wanted = name.clone().into_bytes();
                wanted.resize(if *is_prefix { name.len() } else { 16 }, 0);
                code.meta(META_INPUT_NAME, REGISTER).compare(*holds, &wanted)
            }
            Self::Carries(protocol) => code.load(Field::Protocol, REGISTER).compare(true, &[*protocol]),
            Self::IsNew => code.state().mask(&STATE_NEW.to_ne_bytes(), &[0; 4]).compare(false, &[0; 4]),
            Self::Unmarked(mark) => {
                code.meta(META_MARK, REGISTER).mask(&mark.to_ne_bytes(), &[0; 4]).compare(true, &[0; 4])
            }
            Self::OneIn(count) => code.random_below(*count).compare(true, &[0; 4]),
            Self::Dispatch(fields, map) => {
                fields.iter().fold(REGISTER, |register, field| {
                    code.load(*field, register);
                    register + field.length(family).div_ceil(4)
                });
                code.dispatch(map, None)
            }
            Self::GotoAnyOf(targets) => {
                code.random_below(targets.len() as u32).dispatch(ANONYMOUS_NAME, Some(latest_set))
            }
            Self::Remember(set, seconds) => code.load(Field::Source, REGISTER).refresh(set, *seconds),
            Self::SetMark(mark) => code.change_mark(*mark, *mark),
            Self::ClearMark(mark) => code.change_mark(*mark, 0),
            Self::Masquerade => code.add("masq", |out| out.be32(1, FULLY_RANDOM)),
            Self::Dnat(target) => code.dnat(*target),
            Self::Reject => code.reject(),
            Self::Then(verdict) => {
                code.add("immediate", |out| out.be32(1, VERDICT_REGISTER).nest(2, |data| verdict.write(data)))
            }
        };
        code.out
    }
}

/// Writes expressions. Each numbers its attributes on its own, as `linux/netfilter/nf_tables.h` lists them.
struct Code<'a> {
    out: &'a mut Request,
    family: IpFamily,
}

impl Code<'_> {
    fn add(&mut self, name: &str, fill: impl FnOnce(&mut Request) -> &mut Request) -> &mut Self {
        self.out.nest(LIST_ITEM, |expression| expression.text(1, name).nest(2, fill));
        self
    }

    fn load(&mut self, field: Field, register: u32) -> &mut Self {
        let network_header = 1;
        let transport_header = 2;
        let length = field.length(self.family);
        let (header, offset) = match field {
            Field::Source => (network_header, self.family.pick(12, 8)),
            Field::Destination => (network_header, self.family.pick(16, 24)),
            Field::DestinationPort => (transport_header, 2),
            Field::Protocol => return self.meta(META_PROTOCOL, register),
        };
        self.add("payload", |out| out.be32(1, register).be32(2, header).be32(3, offset).be32(4, length))
    }

    fn meta(&mut self, key: u32, register: u32) -> &mut Self {
        self.add("meta", |out| out.be32(1, register).be32(2, key))
    }

    fn state(&mut self) -> &mut Self {
        self.add("ct", |out| out.be32(1, REGISTER).be32(2, 0))
    }

    fn route_type(&mut self, field: Field) -> &mut Self {
        let address_type = 3;
        let of_field = if field == Field::Source { 1 } else { 2 };
        self.add("fib", |out| out.be32(1, REGISTER).be32(2, address_type).be32(3, of_field))
    }

    fn random_below(&mut self, count: u32) -> &mut Self {
        let random = 1;
        self.add("numgen", |out| out.be32(1, REGISTER).be32(2, count).be32(3, random))
    }

    fn mask(&mut self, and: &[u8], xor: &[u8]) -> &mut Self {
        self.add("bitwise", |out| {
            out.be32(1, REGISTER).be32(2, REGISTER).be32(3, and.len() as u32);
            out.nest(4, |data| data.bytes(DATA_VALUE, and)).nest(5, |data| data.bytes(DATA_VALUE, xor))
        })
    }

    fn compare(&mut self, is_equal: bool, value: &[u8]) -> &mut Self {
        self.add("cmp", |out| {
            out.be32(1, REGISTER).be32(2, (!is_equal).into()).nest(3, |data| data.bytes(DATA_VALUE, value))
        })
    }

    fn dispatch(&mut self, map: &str, id: Option<u32>) -> &mut Self {
        self.add("lookup", |out| {
            id.into_iter().fold(out.text(1, map).be32(2, REGISTER).be32(3, VERDICT_REGISTER), |out, id| out.be32(4, id))
        })
    }

    fn refresh(&mut self, set: &str, seconds: u32) -> &mut Self {
        let update = 1;
        self.add("dynset", |out| out.text(1, set).be32(3, update).be32(4, REGISTER).bytes(6, &milliseconds(seconds)))
    }

    fn change_mark(&mut self, bits: u32, to: u32) -> &mut Self {
        self.meta(META_MARK, REGISTER).mask(&(!bits).to_ne_bytes(), &to.to_ne_bytes());
        self.add("meta", |out| out.be32(2, META_MARK).be32(3, REGISTER))
    }

    fn dnat(&mut self, target: SocketAddr) -> &mut Self {
        let of_destination = 1;
        let family = number_of(self.family).into();
        let port_register = REGISTER + 4;
        for (register, value) in [(REGISTER, octets(target.ip())), (port_register, target.port().to_be_bytes().into())]
        {
            self.add("immediate", |out| out.be32(1, register).nest(2, |data| data.bytes(DATA_VALUE, &value)));
        }
        self.add("nat", |out| out.be32(1, of_destination).be32(2, family).be32(3, REGISTER).be32(5, port_register))
    }

    fn reject(&mut self) -> &mut Self {
        let with_icmp = 0;
        let port_unreachable = self.family.pick(3, 4);
        self.add("reject", |out| out.be32(1, with_icmp).bytes(2, &[port_unreachable]))
    }
}
