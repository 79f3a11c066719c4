//! The message types and attribute numbers of nftables, as `linux/netfilter/nf_tables.h` lists them.

pub const SUBSYSTEM: u16 = 10;
pub const GET_GENERATION: u16 = SUBSYSTEM << 8 | 16;

/// Each kind of object has three consecutive message types, in the order of [`Verb`]. The value is the first of them.
#[derive(Clone, Copy)]
pub enum Object {
    Table = 0,
    Chain = 3,
    Rule = 6,
    Set = 9,
    Element = 12,
}

/// What a message does to an object.
#[derive(Clone, Copy)]
pub enum Verb {
    New,
    Get,
    Delete,
}

pub fn message_type(verb: Verb, object: Object) -> u16 {
    SUBSYSTEM << 8 | (object as u16 + verb as u16)
}

/// Attribute types. Every object names its table in its first attribute.
pub mod attribute {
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
    pub const RULE_USER_DATA: u16 = 7;
    pub const SET_NAME: u16 = 2;
    pub const SET_FLAGS: u16 = 3;
    pub const SET_KEY_TYPE: u16 = 4;
    pub const SET_KEY_LENGTH: u16 = 5;
    pub const SET_DATA_TYPE: u16 = 6;
    pub const SET_DATA_LENGTH: u16 = 7;
    pub const SET_ID: u16 = 10;
    pub const SET_TIMEOUT: u16 = 11;
    pub const SET_USER_DATA: u16 = 13;
    pub const ELEMENTS: u16 = 3;
    pub const ELEMENTS_SET_ID: u16 = 4;
    pub const ELEMENT_KEY: u16 = 1;
    pub const ELEMENT_DATA: u16 = 2;
    pub const LIST_ITEM: u16 = 1;
    pub const DATA_VALUE: u16 = 1;
    pub const DATA_VERDICT: u16 = 2;
}

/// The flag of a set that belongs to one rule.
pub const ANONYMOUS: u32 = 0x1;
/// The policy of a base chain that lets packets pass.
pub const ACCEPT: u32 = 1;

/// The name of an anonymous map. The kernel puts a number in place of `%d`.
pub const ANONYMOUS_NAME: &str = "__map%d";
