//! keelet is a program, and [`main`] is its whole interface. `docs/architecture.md` is the map of what lies below.

#![cfg_attr(test, allow(clippy::disallowed_methods, reason = "a test joins its own tasks"))]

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
mod plugins;
mod pod;
mod problems;
mod proxy;
mod resources;
mod runtime;
mod server;
mod shutdown;
mod stats;
mod supervisor;
mod transport;
mod volume;
mod watch_channel;

pub use crate::cli::main;
