//! Reads one table, and commits transactions to it.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use netlink_packet_core::NLM_F_DUMP;
use netlink_sys::protocols::NETLINK_NETFILTER;
use rustix::io::Errno;

use super::generation::GenerationTracker;
use super::protocol::attribute::*;
use super::protocol::{ACCEPT, ANONYMOUS, Object, Verb, message_type};
use super::rule::{Verdict, parse_digest};
use super::transaction::{Hook, Transaction};
use crate::IoContext;
use crate::netlink::message::{Attribute, Request, address_family};
use crate::netlink::socket::{Socket, ignore_errors};
use crate::network::ip_family::IpFamily;

/// The keys of a set, each with its verdict if the set is a map.
pub type Elements = BTreeMap<Vec<u8>, Option<Verdict>>;

/// The chains, rules and named sets that the kernel has in a table.
#[derive(Debug, Default, PartialEq)]
pub struct Snapshot {
    /// Whether the table exists, is not dormant, and has only base chains whose policy is to accept.
    pub is_active: bool,
    /// The hook of each base chain, keyed by the chain's name.
    pub hooks: BTreeMap<String, Hook>,
    /// The `digest` of each rule, keyed by chain name. A rule that another program wrote has the digest 0.
    pub chains: BTreeMap<String, Vec<u64>>,
    pub sets: BTreeSet<String>,
}

impl Snapshot {
    pub(super) fn add_chain(&mut self, chain: Attribute) {
        let name = chain.get(CHAIN_NAME).text();
        let hook = chain.get(CHAIN_HOOK);
        self.chains.insert(name.into(), Vec::new());
        if !hook.0.is_empty() {
            let number = hook.get(HOOK_NUMBER).be32();
            let priority = hook.get(HOOK_PRIORITY).be32().cast_signed();
            let is_nat = chain.get(CHAIN_TYPE).text() == "nat";
            self.hooks.insert(name.into(), Hook { number, priority, is_nat });
            self.is_active &= chain.get(CHAIN_POLICY).be32() == ACCEPT;
        }
    }

    pub(super) fn add_rule(&mut self, rule: Attribute) {
        if let Some(rules) = self.chains.get_mut(rule.get(RULE_CHAIN).text()) {
            rules.push(parse_digest(rule.get(RULE_USER_DATA)));
        }
    }

    pub(super) fn add_set(&mut self, set: Attribute) {
        if set.get(SET_FLAGS).be32() & ANONYMOUS == 0 {
            self.sets.insert(set.get(SET_NAME).text().into());
        }
    }
}

pub(super) fn parse_elements(message: Attribute) -> impl Iterator<Item = (Vec<u8>, Option<Verdict>)> {
    message.get(ELEMENTS).children().map(|(_, element)| {
        let verdict = Verdict::read(element.get(ELEMENT_DATA).get(DATA_VERDICT));
        (element.get(ELEMENT_KEY).get(DATA_VALUE).0.into(), verdict)
    })
}

/// A handle to one table, which need not exist.
pub struct Table {
    socket: Socket,
    family: IpFamily,
    name: &'static str,
}

impl Table {
    pub fn named(family: IpFamily, name: &'static str) -> io::Result<Self> {
        Ok(Self { socket: Socket::open(NETLINK_NETFILTER).on("open", "nfnetlink")?, family, name })
    }

    pub fn begin(&self) -> Transaction {
        Transaction::new(self.family, self.name)
    }

    /// Applies the transaction atomically: all of it takes effect, or none of it.
    pub fn commit(&self, transaction: Transaction) -> io::Result<()> {
        self.socket.execute(&transaction.finish()).map_err(|error| self.with_context("write", error))?;
        GenerationTracker::count_own_commits(1);
        Ok(())
    }

    pub fn exists(&self) -> bool {
        self.flags().is_ok()
    }

    /// Reads all but the elements of sets. A missing table gives an empty snapshot.
    pub fn read(&self) -> io::Result<Snapshot> {
        let mut found = Snapshot::default();
        match self.flags() {
            Err(Errno::NOENT) => return Ok(found),
            flags => found.is_active = flags.map_err(|error| self.with_context("read", error))? == 0,
        }
        self.list(Object::Chain, None, |chain| found.add_chain(chain))?;
        self.list(Object::Rule, None, |rule| found.add_rule(rule))?;
        self.list(Object::Set, None, |set| found.add_set(set))?;
        Ok(found)
    }

    pub fn chain_names(&self) -> io::Result<BTreeSet<String>> {
        let mut names = BTreeSet::new();
        self.list(Object::Chain, None, |chain| _ = names.insert(chain.get(CHAIN_NAME).text().into()))?;
        Ok(names)
    }

    pub fn elements(&self, set: &str) -> io::Result<Elements> {
        let mut all = Elements::new();
        self.list(Object::Element, Some(set), |reply| all.extend(parse_elements(reply)))?;
        Ok(all)
    }

    fn flags(&self) -> Result<u32, Errno> {
        let mut flags = 0;
        self.socket.query(&self.get_request(Object::Table, 0, None), |table| flags = table.get(TABLE_FLAGS).be32())?;
        Ok(flags)
    }

    fn list(&self, object: Object, set: Option<&str>, mut read: impl FnMut(Attribute)) -> io::Result<()> {
        // The kernel dumps the chains of every table, whichever table the request names.
        let listed = self.socket.query(&self.get_request(object, NLM_F_DUMP, set), |one| {
            if one.get(TABLE).text() == self.name {
                read(one);
            }
        });
        ignore_errors(&[Errno::NOENT], listed).map_err(|error| self.with_context("read", error))
    }

    fn get_request(&self, object: Object, flags: u16, set: Option<&str>) -> Request {
        let mut request = Request::default();
        request.message(message_type(Verb::Get, object), flags, &[address_family(self.family), 0, 0, 0], |request| {
            set.into_iter().fold(request.text(TABLE, self.name), |request, set| request.text(SET_NAME, set))
        });
        request
    }

    /// Names the table in the error, and the modules to check if a missing one could be the cause.
    fn with_context(&self, action: &str, error: Errno) -> io::Error {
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
