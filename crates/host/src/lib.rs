//! The operating system, as keelet uses it. This is the only crate with `unsafe` code.
//!
//! The file and mount functions can block in the kernel, so call them through [`blocking`].

#![allow(unsafe_code, reason = "this crate is the only one that calls the kernel directly")]

mod async_fd;
pub mod block;
pub mod cgroups;
mod errors;
pub mod files;
pub mod kernel;
pub mod machine;
pub mod mounts;
pub mod netlink;
pub mod network;
pub mod process;
pub mod systemd;
mod threads;

pub use self::errors::{IoContext, if_present, with_causes};
pub use self::threads::{blocking, lock};
