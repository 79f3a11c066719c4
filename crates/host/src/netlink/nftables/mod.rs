//! Reads and writes nftables directly, because `nft` would load a whole table for every change.

mod expression;
mod generation;
mod protocol;
mod rule;
mod set_key;
mod table;
mod transaction;

pub use self::generation::{GenerationTracker, is_available};
pub use self::rule::{Field, Rule, Statement, Verdict, digest};
pub use self::set_key::{parse_service_key, set_key};
pub use self::table::{Elements, Snapshot, Table};
pub use self::transaction::{Hook, SetKind, Transaction};

#[cfg(test)]
mod tests;
