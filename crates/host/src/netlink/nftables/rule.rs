//! The rules that keelet writes, as values, and the digest by which it recognises them in the kernel.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::SocketAddr;

use ipnet::IpNet;

use super::protocol::attribute::DATA_VERDICT;
use crate::netlink::message::{Attribute, Request};
use crate::network::ip_family::IpFamily;

/// A packet passes through the statements in order, until a match fails.
pub type Rule = Vec<Statement>;

/// A match or an action of a rule.
///
/// The position of a variant is part of the [`digest`]. Reordering the variants makes the next start rewrite every
/// chain.
#[derive(Clone, Debug, PartialEq, Hash)]
pub enum Statement {
    InCidr(Field, IpNet),
    NotInCidr(Field, IpNet),
    /// Matches if the address is one of this machine's.
    IsLocal(Field),
    InSet(Field, String),
    /// Compares the name of the input interface, or its start with `is_prefix`. Without `is_equal`, the match is
    /// negated.
    InputInterface {
        name: String,
        is_prefix: bool,
        is_equal: bool,
    },
    /// Matches an IP protocol number.
    IsProtocol(u8),
    IsNewConnection,
    /// Matches if the packet's mark has none of these bits.
    LacksMark(u32),
    /// Matches one packet in this many, at random.
    RandomOneIn(u32),
    /// Looks these fields up in the named map, and follows the verdict found there.
    VerdictMap(&'static [Field], &'static str),
    /// Goes to one of these chains, chosen at random through an anonymous map.
    GotoRandom(Vec<String>),
    /// Keeps the source address in the named set for this many seconds.
    UpdateSet(String, u32),
    SetMark(u32),
    ClearMark(u32),
    Masquerade,
    Dnat(SocketAddr),
    Reject,
    Immediate(Verdict),
    /// Matches a connection whose destination has been translated.
    IsDnat,
    /// Matches if the named set has the concatenation of these fields.
    InConcatenatedSet(&'static [Field], &'static str),
    /// Translates the destination to one of these, chosen at random through an anonymous map.
    DnatRandom(Vec<SocketAddr>),
}

/// A part of a packet's headers.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub enum Field {
    Source,
    Destination,
    Protocol,
    DestinationPort,
}

/// What happens next to a packet.
#[derive(Clone, Debug, PartialEq, Hash)]
pub enum Verdict {
    Drop,
    Return,
    Jump(String),
    Goto(String),
    /// A verdict code that keelet never writes, but may read.
    Other(i32),
}

/// The type of the digest in a rule's user data. `nft` does not know this type, so it neither shows nor writes it.
const DIGEST_TYPE: u8 = b'k';

/// A hash that is stored with the rule, so that a table can be compared without decompiling its expressions.
pub fn digest(rule: &Rule) -> u64 {
    let mut hasher = DefaultHasher::new();
    rule.hash(&mut hasher);
    hasher.finish()
}

pub(super) fn user_data(rule: &Rule) -> Vec<u8> {
    [&[DIGEST_TYPE, 8][..], &digest(rule).to_be_bytes()].concat()
}

/// Returns 0 if the user data holds no digest.
pub(super) fn parse_digest(user_data: Attribute) -> u64 {
    user_data.0.strip_prefix(&[DIGEST_TYPE, 8]).map_or(0, |digest| u64::from_be_bytes(Attribute(digest).array()))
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

    /// The number of the field's data type in `nft`, which needs it to list a set.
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

    pub(super) fn read(verdict: Attribute) -> Option<Self> {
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
