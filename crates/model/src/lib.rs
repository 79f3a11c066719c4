//! The parts of API objects that a node acts on, with the API server's defaults built in.

mod container;
pub mod document;
mod downward;
pub mod names;
mod node;
mod pod;
pub mod quantity;
mod resources;
mod scheduling;
mod security;
mod storage;
mod taint;
mod unknown;
mod volume;

use std::collections::BTreeMap;
use std::str::FromStr;

use jiff::Timestamp;
use serde::{Deserialize, Deserializer};

pub use self::container::*;
pub use self::downward::*;
pub use self::node::*;
pub use self::pod::*;
pub use self::quantity::Quantity;
pub use self::resources::*;
pub use self::scheduling::*;
pub use self::security::*;
pub use self::storage::*;
pub use self::taint::{Taint, TaintEffect};
pub use self::unknown::*;
pub use self::volume::*;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Meta {
    pub name: String,
    pub namespace: String,
    pub uid: String,
    pub generation: i64,
    #[serde(deserialize_with = "text_or_default")]
    pub resource_version: Option<u64>,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub creation_timestamp: Option<Timestamp>,
    pub deletion_timestamp: Option<Timestamp>,
    pub deletion_grace_period_seconds: Option<i64>,
}

/// Reads a string into a type, and anything that is no such value (`""`, `"None"`) into `None`.
pub fn text_or_default<'de, D: Deserializer<'de>, T: FromStr>(deserializer: D) -> Result<Option<T>, D::Error> {
    Ok(String::deserialize(deserializer)?.parse().ok())
}

/// Seconds from a spec, within bounds in which no clock overflows.
pub fn seconds(count: i64) -> std::time::Duration {
    std::time::Duration::from_secs(count.clamp(0, i32::MAX.into()).cast_unsigned())
}
