//! Compiles the statements of a rule to the kernel's expressions.

use std::net::SocketAddr;

use super::protocol::ANONYMOUS_NAME;
use super::protocol::attribute::{DATA_VALUE, LIST_ITEM};
use super::rule::{Field, Statement, milliseconds};
use crate::netlink::message::{Request, address_family, octets};
use crate::network::ip_family::IpFamily;

const VERDICT_REGISTER: u32 = 0;
/// The first of the four-byte registers. A longer value continues in the following ones.
const REGISTER: u32 = 8;
const META_MARK: u32 = 3;
const META_INPUT_NAME: u32 = 6;
const META_PROTOCOL: u32 = 16;
const CONNTRACK_STATE: u32 = 0;
const CONNTRACK_STATUS: u32 = 2;
const STATE_NEW: u32 = 8;
const STATUS_DNAT: u32 = 0x20;
const ROUTE_LOCAL: u32 = 2;
const FULLY_RANDOM: u32 = 0x10;

impl Statement {
    /// Appends the statement's expressions. `anonymous_set_id` is the id of the anonymous map made for it, if it needs
    /// one.
    pub(super) fn write<'a>(&self, out: &'a mut Request, family: IpFamily, anonymous_set_id: u32) -> &'a mut Request {
        let mut writer = ExpressionWriter { out, family };
        match self {
            Self::InCidr(field, range) | Self::NotInCidr(field, range) => {
                writer.load(*field, REGISTER);
                if range.prefix_len() < range.max_prefix_len() {
                    writer.mask(&octets(range.netmask()), &octets(family.unspecified()));
                }
                writer.compare(matches!(self, Self::InCidr(..)), &octets(range.network()))
            }
            Self::IsLocal(field) => writer.route_type(*field).compare(true, &ROUTE_LOCAL.to_ne_bytes()),
            Self::InSet(field, set) => writer.load(*field, REGISTER).is_in(set),
            Self::InputInterface { name, is_prefix, is_equal } => {
                let mut wanted = name.clone().into_bytes();
                wanted.resize(if *is_prefix { name.len() } else { 16 }, 0);
                writer.meta(META_INPUT_NAME, REGISTER).compare(*is_equal, &wanted)
            }
            Self::IsProtocol(protocol) => writer.load(Field::Protocol, REGISTER).compare(true, &[*protocol]),
            Self::IsNewConnection => writer.has_conntrack_bit(CONNTRACK_STATE, STATE_NEW),
            Self::IsDnat => writer.has_conntrack_bit(CONNTRACK_STATUS, STATUS_DNAT),
            Self::LacksMark(mark) => {
                writer.meta(META_MARK, REGISTER).mask(&mark.to_ne_bytes(), &[0; 4]).compare(true, &[0; 4])
            }
            Self::RandomOneIn(count) => writer.random_below(*count).compare(true, &[0; 4]),
            Self::InConcatenatedSet(fields, set) => writer.load_all(fields).is_in(set),
            Self::VerdictMap(fields, map) => writer.load_all(fields).look_up(map, None, VERDICT_REGISTER),
            Self::GotoRandom(targets) => writer.random_below(targets.len() as u32).look_up(
                ANONYMOUS_NAME,
                Some(anonymous_set_id),
                VERDICT_REGISTER,
            ),
            Self::DnatRandom(targets) => writer
                .random_below(targets.len() as u32)
                .look_up(ANONYMOUS_NAME, Some(anonymous_set_id), REGISTER)
                .dnat(),
            Self::UpdateSet(set, seconds) => writer.load(Field::Source, REGISTER).update_set(set, *seconds),
            Self::SetMark(mark) => writer.change_mark(*mark, *mark),
            Self::ClearMark(mark) => writer.change_mark(*mark, 0),
            Self::Masquerade => writer.add("masq", |out| out.be32(1, FULLY_RANDOM)),
            Self::Dnat(target) => writer.load_target(*target).dnat(),
            Self::Reject => writer.reject(),
            Self::Immediate(verdict) => {
                writer.add("immediate", |out| out.be32(1, VERDICT_REGISTER).nest(2, |data| verdict.write(data)))
            }
        };
        writer.out
    }
}

/// Appends expressions to a rule. Each kind of expression numbers its own attributes, as `linux/netfilter/nf_tables.h`
/// lists them.
struct ExpressionWriter<'a> {
    out: &'a mut Request,
    family: IpFamily,
}

impl ExpressionWriter<'_> {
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

    /// Puts the fields side by side, as the key of a set has them.
    fn load_all(&mut self, fields: &[Field]) -> &mut Self {
        let mut register = REGISTER;
        for field in fields {
            self.load(*field, register);
            register += field.length(self.family).div_ceil(4);
        }
        self
    }

    fn has_conntrack_bit(&mut self, key: u32, bit: u32) -> &mut Self {
        self.add("ct", |out| out.be32(1, REGISTER).be32(2, key));
        self.mask(&bit.to_ne_bytes(), &[0; 4]).compare(false, &[0; 4])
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

    fn is_in(&mut self, set: &str) -> &mut Self {
        self.add("lookup", |out| out.text(1, set).be32(2, REGISTER))
    }

    fn look_up(&mut self, map: &str, id: Option<u32>, into_register: u32) -> &mut Self {
        self.add("lookup", |out| {
            id.into_iter().fold(out.text(1, map).be32(2, REGISTER).be32(3, into_register), |out, id| out.be32(4, id))
        })
    }

    fn update_set(&mut self, set: &str, seconds: u32) -> &mut Self {
        let update = 1;
        self.add("dynset", |out| out.text(1, set).be32(3, update).be32(4, REGISTER).bytes(6, &milliseconds(seconds)))
    }

    fn change_mark(&mut self, bits: u32, to: u32) -> &mut Self {
        self.meta(META_MARK, REGISTER).mask(&(!bits).to_ne_bytes(), &to.to_ne_bytes());
        self.add("meta", |out| out.be32(2, META_MARK).be32(3, REGISTER))
    }

    /// The register that follows an address.
    fn port_register(&self) -> u32 {
        REGISTER + Field::Destination.length(self.family) / 4
    }

    fn load_target(&mut self, target: SocketAddr) -> &mut Self {
        let port = target.port().to_be_bytes().into();
        for (register, value) in [(REGISTER, octets(target.ip())), (self.port_register(), port)] {
            self.add("immediate", |out| out.be32(1, register).nest(2, |data| data.bytes(DATA_VALUE, &value)));
        }
        self
    }

    /// Translates the destination to the address and the port in the registers.
    fn dnat(&mut self) -> &mut Self {
        let of_destination = 1;
        let family = address_family(self.family).into();
        let port_register = self.port_register();
        self.add("nat", |out| out.be32(1, of_destination).be32(2, family).be32(3, REGISTER).be32(5, port_register))
    }

    fn reject(&mut self) -> &mut Self {
        let with_icmp = 0;
        let port_unreachable = self.family.pick(3, 4);
        self.add("reject", |out| out.be32(1, with_icmp).bytes(2, &[port_unreachable]))
    }
}
