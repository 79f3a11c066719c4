//! keelet is a program, and [`main`] is its whole interface. `docs/architecture.md` is the map of what lies below.

mod agent;
mod cli;
mod client;
mod dynamic_config;
mod eviction;
mod flow_control;
mod gc;
mod images;
mod metrics;
mod node;
mod pod;
mod proxy;
mod resources;
mod runtime;
mod server;
mod shutdown;
mod stats;
mod transport;
mod volume;

pub use crate::cli::main;
