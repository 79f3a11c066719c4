//! The config controller: a ConfigMap, assigned by a label on the Node, is laid over the local configuration.
//!
//! A process runs on one configuration for all its life. The [`Keeper`] owns the records on disk and decides which one
//! that is. The [`Controller`] feeds it what the cluster asks for and how the [`trial`] goes, and asks for a restart
//! whenever the answer changes.

mod bootstrap;
mod checkpoint;
mod controller;
mod fitness;
mod keeper;
mod metrics;
mod source;
mod status;
mod store;
mod trial;

pub use self::bootstrap::preview;
pub use self::controller::{Controller, Links};

#[cfg(test)]
mod tests;
