//! Builds a batch of changes to one table, which the kernel applies atomically.

use std::net::SocketAddr;

use netlink_packet_core::{NLM_F_APPEND, NLM_F_CREATE};

use super::protocol::attribute::*;
use super::protocol::{ANONYMOUS, ANONYMOUS_NAME, Object, SUBSYSTEM, Verb, message_type};
use super::rule;
use super::rule::{Field, Rule, Statement, Verdict};
use crate::netlink::message::{Request, address_family, octets};
use crate::network::ip_family::IpFamily;

const BATCH_BEGIN: u16 = 0x10;
const BATCH_END: u16 = 0x11;

const CONSTANT: u32 = 0x2;
const MAP: u32 = 0x8;
const EXPIRING: u32 = 0x10;
const DYNAMIC: u32 = 0x20;
const VERDICT_TYPE: u32 = 0xffff_ff00;
const INTEGER_TYPE: u32 = 4;

/// This many elements fit into one attribute even if each names a chain of the greatest length.
const ELEMENTS_PER_MESSAGE: usize = 128;

/// Where a base chain is attached to netfilter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Hook {
    pub number: u32,
    pub priority: i32,
    pub is_nat: bool,
}

impl Hook {
    pub const PREROUTING: u32 = 0;
    pub const INPUT: u32 = 1;
    pub const FORWARD: u32 = 2;
    pub const OUTPUT: u32 = 3;
    pub const POSTROUTING: u32 = 4;
}

/// What a named set holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SetKind {
    /// Concatenations of these fields.
    Keys(&'static [Field]),
    /// Addresses that rules add, and that expire after this many seconds.
    Recent(u32),
    /// A map from the concatenation of these fields to a verdict.
    Verdicts(&'static [Field]),
}

/// What a map has for a key.
#[derive(Clone, Copy)]
enum Data<'a> {
    Verdict(&'a Verdict),
    Value(&'a [u8]),
}

/// Changes that have not been committed yet. They take effect in the order in which they were added.
pub struct Transaction {
    request: Request,
    family: IpFamily,
    table: &'static str,
    /// The id of the last set that was declared. A rule refers to an anonymous set by its id.
    last_set_id: u32,
}

impl Transaction {
    pub(super) fn new(family: IpFamily, table: &'static str) -> Self {
        Self { request: Request::default(), family, table, last_set_id: 0 }.with_batch_marker(BATCH_BEGIN)
    }

    pub(super) fn finish(self) -> Request {
        self.with_batch_marker(BATCH_END).request
    }

    pub fn add_table(&mut self) {
        self.write(Verb::New, Object::Table, NLM_F_CREATE, |table| table);
    }

    /// Deletes the table with all that it holds. The table is added first, so that it need not exist.
    pub fn delete_table(&mut self) {
        self.add_table();
        self.write(Verb::Delete, Object::Table, 0, |table| table);
    }

    pub fn add_chain(&mut self, name: &str, hook: Option<Hook>) {
        self.write(Verb::New, Object::Chain, NLM_F_CREATE, |chain| {
            if let Some(Hook { number, priority, is_nat }) = hook {
                chain.nest(CHAIN_HOOK, |hook| {
                    hook.be32(HOOK_NUMBER, number).be32(HOOK_PRIORITY, priority.cast_unsigned())
                });
                chain.text(CHAIN_TYPE, if is_nat { "nat" } else { "filter" });
            }
            chain.text(CHAIN_NAME, name)
        });
    }

    pub fn flush_chain(&mut self, name: &str) {
        self.write(Verb::Delete, Object::Rule, 0, |rules| rules.text(RULE_CHAIN, name));
    }

    pub fn delete_chain(&mut self, name: &str) {
        self.write(Verb::Delete, Object::Chain, 0, |chain| chain.text(CHAIN_NAME, name));
    }

    pub fn add_rule(&mut self, chain: &str, rule: &Rule) {
        for statement in rule {
            match statement {
                Statement::GotoRandom(targets) => {
                    let verdicts: Vec<_> = targets.iter().cloned().map(Verdict::Goto).collect();
                    self.add_numbered_map(None, verdicts.iter().map(Data::Verdict));
                }
                Statement::DnatRandom(targets) => {
                    let padded = |target: &SocketAddr| {
                        [&octets(target.ip())[..], &target.port().to_be_bytes(), &[0; 2]].concat()
                    };
                    let values: Vec<_> = targets.iter().map(padded).collect();
                    let fields = [Field::Destination, Field::DestinationPort];
                    self.add_numbered_map(Some(&fields), values.iter().map(|value| Data::Value(value)));
                }
                _ => {}
            }
        }
        let family = self.family;
        let anonymous_set_id = self.last_set_id;
        self.write(Verb::New, Object::Rule, NLM_F_CREATE | NLM_F_APPEND, |out| {
            out.text(RULE_CHAIN, chain).bytes(RULE_USER_DATA, &rule::user_data(rule));
            out.nest(RULE_EXPRESSIONS, |out| {
                rule.iter().fold(out, |out, statement| statement.write(out, family, anonymous_set_id))
            })
        });
    }

    pub fn add_set(&mut self, name: &str, kind: SetKind) {
        let (flags, fields) = match kind {
            SetKind::Keys(fields) => (0, fields),
            SetKind::Recent(_) => (EXPIRING | DYNAMIC, &[Field::Source][..]),
            SetKind::Verdicts(fields) => (MAP, fields),
        };
        self.declare_set(name, flags, self.type_and_length(fields), |set| match kind {
            SetKind::Verdicts(_) => set.be32(SET_DATA_TYPE, VERDICT_TYPE),
            SetKind::Recent(seconds) => set.bytes(SET_TIMEOUT, &rule::milliseconds(seconds)),
            SetKind::Keys(_) => set,
        });
    }

    pub fn delete_set(&mut self, name: &str) {
        self.write(Verb::Delete, Object::Set, 0, |set| set.text(SET_NAME, name));
    }

    pub fn add_elements(&mut self, set: &str, elements: &[(&[u8], Option<&Verdict>)]) {
        let elements = elements.iter().map(|(key, verdict)| (*key, verdict.map(Data::Verdict)));
        self.write_elements(Verb::New, set, &elements.collect::<Vec<_>>());
    }

    pub fn delete_elements(&mut self, set: &str, keys: &[&[u8]]) {
        self.write_elements(Verb::Delete, set, &keys.iter().map(|key| (*key, None)).collect::<Vec<_>>());
    }

    /// The number of the type, and the length in bytes, of a concatenation of fields.
    fn type_and_length(&self, fields: &[Field]) -> (u32, u32) {
        let number = fields.iter().fold(0, |all, field| all << 6 | field.type_number(self.family));
        (number, fields.iter().map(|field| field.length(self.family).next_multiple_of(4)).sum())
    }

    /// Declares an anonymous map from the numbers 0, 1, 2 and so on to values with these `fields`, or else to verdicts.
    fn add_numbered_map<'a>(&mut self, fields: Option<&[Field]>, data: impl Iterator<Item = Data<'a>>) {
        // This user data tells `nft list` that the keys are in the host's byte order.
        let user_data = [&[0, 4][..], &1u32.to_ne_bytes()].concat();
        let values = fields.map(|fields| self.type_and_length(fields));
        self.declare_set(ANONYMOUS_NAME, ANONYMOUS | CONSTANT | MAP, (INTEGER_TYPE, 4), |set| {
            set.bytes(SET_USER_DATA, &user_data);
            match values {
                Some((number, length)) => set.be32(SET_DATA_TYPE, number).be32(SET_DATA_LENGTH, length),
                None => set.be32(SET_DATA_TYPE, VERDICT_TYPE),
            }
        });
        let pairs: Vec<_> = (0u32..).map(u32::to_ne_bytes).zip(data).collect();
        let elements: Vec<_> = pairs.iter().map(|(key, data)| (&key[..], Some(*data))).collect();
        self.write_elements(Verb::New, ANONYMOUS_NAME, &elements);
    }

    fn declare_set(
        &mut self,
        name: &str,
        flags: u32,
        (key_type, key_length): (u32, u32),
        add_attributes: impl FnOnce(&mut Request) -> &mut Request,
    ) {
        self.last_set_id += 1;
        let id = self.last_set_id;
        self.write(Verb::New, Object::Set, NLM_F_CREATE, |set| {
            set.text(SET_NAME, name).be32(SET_ID, id).be32(SET_FLAGS, flags);
            add_attributes(set.be32(SET_KEY_TYPE, key_type).be32(SET_KEY_LENGTH, key_length))
        });
    }

    fn write_elements(&mut self, verb: Verb, set: &str, elements: &[(&[u8], Option<Data>)]) {
        let id = (set == ANONYMOUS_NAME).then_some(self.last_set_id);
        for chunk in elements.chunks(ELEMENTS_PER_MESSAGE) {
            self.write(verb, Object::Element, 0, |out| {
                id.into_iter().fold(out.text(SET_NAME, set), |out, id| out.be32(ELEMENTS_SET_ID, id));
                out.nest(ELEMENTS, |list| chunk.iter().fold(list, |list, (key, data)| write_element(list, key, *data)))
            });
        }
    }

    fn write(&mut self, verb: Verb, object: Object, flags: u16, fill: impl FnOnce(&mut Request) -> &mut Request) {
        let header = [address_family(self.family), 0, 0, 0];
        self.request.message(message_type(verb, object), flags, &header, |out| fill(out.text(TABLE, self.table)));
    }

    fn with_batch_marker(mut self, marker: u16) -> Self {
        self.request.message(marker, 0, &[[0, 0], SUBSYSTEM.to_be_bytes()].concat(), |empty| empty);
        self
    }
}

fn write_element<'a>(list: &'a mut Request, key: &[u8], data: Option<Data>) -> &'a mut Request {
    list.nest(LIST_ITEM, |element| {
        element.nest(ELEMENT_KEY, |data| data.bytes(DATA_VALUE, key));
        match data {
            Some(Data::Verdict(verdict)) => element.nest(ELEMENT_DATA, |data| verdict.write(data)),
            Some(Data::Value(value)) => element.nest(ELEMENT_DATA, |data| data.bytes(DATA_VALUE, value)),
            None => element,
        }
    })
}
