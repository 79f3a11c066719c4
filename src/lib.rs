//! keelet is a program, and [`main`] is its whole interface. `docs/architecture.md` is the map of what lies below.

mod agent;
mod cluster;
mod commands;
mod config;
mod cri;
#[allow(unsafe_code, reason = "it is the door to the kernel")]
mod host;
mod housekeeping;
mod node;
mod pod;
mod proxy;
mod reconfigure;
mod resources;
mod server;
mod volume;

pub use commands::main;
