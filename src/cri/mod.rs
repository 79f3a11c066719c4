//! The container runtime: its client, its health, its containers' exits and their logs.

mod client;
pub mod exits;
mod health;
pub mod labels;
pub mod logs;

pub use client::{Error, Runtime, unary};
pub use health::{Features, Health};

/// The messages of `proto/cri.proto`.
pub mod wire {
    use std::fmt;

    include!(concat!(env!("OUT_DIR"), "/runtime.v1.rs"));

    impl fmt::Debug for Credentials {
        fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
            out.debug_struct("Credentials").finish_non_exhaustive()
        }
    }

    impl fmt::Debug for Variable {
        fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
            out.debug_struct("Variable").field("name", &self.name).finish_non_exhaustive()
        }
    }
}
