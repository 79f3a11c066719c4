//! keelet is a program, and [`main`] is its whole interface. `docs/architecture.md` is the map of what lies below.

mod agent;
mod cluster;
mod commands;
mod config;
mod cri;
mod host;
mod housekeeping;
mod node;
mod pod;
mod resources;
mod server;
mod volume;

pub use commands::main;
