//! The API server: the client, watches, events, and compact models of the objects that a node reads.

mod api;
mod connection;
pub mod contact;
pub mod credentials;
pub mod events;
#[cfg(test)]
pub mod fake;
pub mod lag;
mod metrics;
pub mod objects;
pub mod offline;
mod reply;
pub mod restores;
mod retry_after;
pub mod services;
pub mod tokens;
pub mod watch;

pub use self::api::{ApiClient, Error};
pub use self::reply::Receipt;
