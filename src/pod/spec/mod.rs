//! From a pod's spec to what the runtime is asked to make.

pub mod container;
mod devices;
mod dns;
mod environment;
mod generator;
mod hosts;
mod mounts;
pub mod sandbox;
mod security;
mod user_ids;

use std::io;

pub use self::environment::{expand, follow_references};
pub use self::generator::ConfigGenerator;
pub use self::mounts::is_recursively_read_only;
pub use self::user_ids::UserIds;
use crate::client::objects;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Host(#[from] io::Error),
    #[error(transparent)]
    Object(#[from] objects::Error),
    #[error("{0}")]
    Invalid(String),
}
