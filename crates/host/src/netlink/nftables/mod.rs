//! One table of nftables, written and read without `nft`, which would load all of the table for every change.

mod rule;
mod transaction;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::io::Errno;
use rustix::net::netlink::NETFILTER;

pub use self::rule::{Field, Rule, Step, Verdict, digest, key, service_in};
pub use self::transaction::{Hook, SetKind, Transaction};
use super::message::{Request, Value, number_of};
use super::{DUMP, Socket, unless};
use crate::IoContext;
use crate::network::ip_family::IpFamily;

const SUBSYSTEM: u16 = 10;
const GET_GENERATION: u16 = SUBSYSTEM << 8 | 16;

/// Each kind of object has three messages in a row, and names its table in its first attribute.
#[derive(Clone, Copy)]
enum Object {
    Table = 0,
    Chain = 3,
    Rule = 6,
    Set = 9,
    Element = 12,
}

#[derive(Clone, Copy)]
enum Verb {
    New,
    Get,
    Delete,
}

fn kind(verb: Verb, object: Object) -> u16 {
    SUBSYSTEM << 8 | (object as u16 + verb as u16)
}

mod attribute {
    pub const TABLE: u16 = 1;
    pub const TABLE_FLAGS: u16 = 2;
    pub const CHAIN_NAME: u16 = 3;
    pub const CHAIN_HOOK: u16 = 4;
    pub const CHAIN_POLICY: u16 = 5;
    pub const CHAIN_TYPE: u16 = 7;
    pub const HOOK_NUMBER: u16 = 1;
    pub const HOOK_PRIORITY: u16 = 2;
    pub const RULE_CHAIN: u16 = 2;
    pub const RULE_EXPRESSIONS: u16 = 4;
    pub const RULE_NOTES: u16 = 7;
    pub const SET_NAME: u16 = 2;
    pub const SET_FLAGS: u16 = 3;
    pub const SET_KEY_TYPE: u16 = 4;
    pub const SET_KEY_LENGTH: u16 = 5;
    pub const SET_DATA_TYPE: u16 = 6;
    pub const SET_ID: u16 = 10;
    pub const SET_TIMEOUT: u16 = 11;
    pub const SET_NOTES: u16 = 13;
    pub const ELEMENTS: u16 = 3;
    pub const ELEMENTS_SET_ID: u16 = 4;
    pub const ELEMENT_KEY: u16 = 1;
    pub const ELEMENT_DATA: u16 = 2;
    pub const LIST_ITEM: u16 = 1;
    pub const DATA_VALUE: u16 = 1;
    pub const DATA_VERDICT: u16 = 2;
}
use attribute::*;

const ANONYMOUS: u32 = 0x1;
const ACCEPT: u32 = 1;

/// The keys of a set, with their verdicts if it is a map.
pub type Elements = BTreeMap<Vec<u8>, Option<Verdict>>;

/// What a table holds.
#[derive(Debug, Default, PartialEq)]
pub struct Snapshot {
    /// It exists, is not dormant, and its base chains accept by default.
    pub is_sound: bool,
    pub hooks: BTreeMap<String, Hook>,
    /// The [`digest`] of each rule, or 0 for one that another program wrote.
    pub chains: BTreeMap<String, Vec<u64>>,
    pub sets: BTreeSet<String>,
}

pub struct Table {
    socket: Socket,
    family: IpFamily,
    name: &'static str,
}

impl Table {
    pub fn named(family: IpFamily, name: &'static str) -> io::Result<Self> {
        Ok(Self { socket: Socket::open(Some(NETFILTER)).on("open", "nfnetlink")?, family, name })
    }

    pub fn begin(&self) -> Transaction {
        Transaction::new(self.family, self.name)
    }

    /// All of it takes effect at once, or none of it.
    pub fn commit(&self, transaction: Transaction) -> io::Result<()> {
        self.socket.tell(&transaction.finish()).map_err(|error| self.explain("write", error))?;
        Commits::count_own(1);
        Ok(())
    }

    pub fn exists(&self) -> bool {
        self.flags().is_ok()
    }

    pub fn read(&self) -> io::Result<Snapshot> {
        let mut found = Snapshot::default();
        match self.flags() {
            Err(Errno::NOENT) => return Ok(found),
            flags => found.is_sound = flags.map_err(|error| self.explain("read", error))? == 0,
        }
        self.list(Object::Chain, None, |chain| {
            let name = chain.get(CHAIN_NAME).text();
            let hook = chain.get(CHAIN_HOOK);
            found.chains.insert(name.into(), Vec::new());
            if !hook.0.is_empty() {
                let number = hook.get(HOOK_NUMBER).be32();
                let priority = hook.get(HOOK_PRIORITY).be32().cast_signed();
                found
                    .hooks
                    .insert(name.into(), Hook { number, priority, is_nat: chain.get(CHAIN_TYPE).text() == "nat" });
                found.is_sound &= chain.get(CHAIN_POLICY).be32() == ACCEPT;
            }
        })?;
        self.list(Object::Rule, None, |one| {
            if let Some(rules) = found.chains.get_mut(one.get(RULE_CHAIN).text()) {
                rules.push(rule::digest_in(one.get(RULE_NOTES)));
            }
        })?;
        self.list(Object::Set, None, |set| {
            if set.get(SET_FLAGS).be32() & ANONYMOUS == 0 {
                found.sets.insert(set.get(SET_NAME).text().into());
            }
        })?;
        Ok(found)
    }

    pub fn elements(&self, set: &str) -> io::Result<Elements> {
        let mut all = Elements::new();
        self.list(Object::Element, Some(set), |reply| {
            for (_, element) in reply.get(ELEMENTS).items() {
                let verdict = Verdict::read(element.get(ELEMENT_DATA).get(DATA_VERDICT));
                all.insert(element.get(ELEMENT_KEY).get(DATA_VALUE).0.into(), verdict);
            }
        })?;
        Ok(all)
    }

    fn flags(&self) -> Result<u32, Errno> {
        let mut flags = 0;
        self.socket.ask(&self.query(Object::Table, 0, None), |table| flags = table.get(TABLE_FLAGS).be32())?;
        Ok(flags)
    }

    fn list(&self, object: Object, set: Option<&str>, mut read: impl FnMut(Value)) -> io::Result<()> {
        // Chains come from every table, whichever is asked for.
        let listed = self.socket.ask(&self.query(object, DUMP, set), |one| {
            if one.get(TABLE).text() == self.name {
                read(one);
            }
        });
        unless(&[Errno::NOENT], listed).map_err(|error| self.explain("read", error))
    }

    fn query(&self, object: Object, flags: u16, set: Option<&str>) -> Request {
        let mut query = Request::default();
        query.message(kind(Verb::Get, object), flags, &[number_of(self.family), 0, 0, 0], |query| {
            set.into_iter().fold(query.text(TABLE, self.name), |query, set| query.text(SET_NAME, set))
        });
        query
    }

    fn explain(&self, action: &str, error: Errno) -> io::Error {
        let table = format!("{} {}", self.family.pick("ip", "ip6"), self.name);
        let cause = io::Error::from(error);
        let remedy = match error {
            Errno::NOENT | Errno::OPNOTSUPP | Errno::INVAL => {
                "; if this lasts, check for the kernel modules nf_tables, nft_chain_nat, nft_nat, nft_masq, nft_ct, \
                 nft_numgen, nft_fib_ipv4 and nft_reject_ipv4, and the last two's IPv6 twins"
            }
            _ => "",
        };
        io::Error::new(cause.kind(), format!("cannot {action} the nftables table {table}: {cause}{remedy}"))
    }
}

pub fn is_available() -> bool {
    Commits::default().foreign().is_some()
}

/// Tells without reading any rule that nobody else has changed one: the kernel counts all commits, and we ours.
#[derive(Default)]
pub struct Commits {
    socket: Option<Socket>,
    foreign_when_marked: Option<u32>,
}

static OWN_COMMITS: AtomicU32 = AtomicU32::new(0);

impl Commits {
    pub fn count_own(count: u32) {
        OWN_COMMITS.fetch_add(count, Ordering::SeqCst);
    }

    /// To be called before the rules are read.
    pub fn mark(&mut self) {
        self.foreign_when_marked = self.foreign();
    }

    pub fn forget_mark(&mut self) {
        self.foreign_when_marked = None;
    }

    pub fn all_ours_since_mark(&mut self) -> bool {
        self.foreign_when_marked.is_some() && self.foreign() == self.foreign_when_marked
    }

    fn foreign(&mut self) -> Option<u32> {
        // Closing a socket waits for the kernel to free the last commit's garbage, so it is kept.
        self.socket = self.socket.take().or_else(|| Socket::open(Some(NETFILTER)).ok());
        let mut query = Request::default();
        let mut generation = 0;
        query.message(GET_GENERATION, 0, &[0; 4], |query| query);
        self.socket.as_ref()?.ask(&query, |reply| generation = reply.get(1).be32()).ok()?;
        Some(generation.wrapping_sub(OWN_COMMITS.load(Ordering::SeqCst)))
    }
}
