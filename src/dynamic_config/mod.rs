//! Dynamic configuration: a ConfigMap, assigned by a label on the Node, is laid over the local configuration.
//!
//! A process runs on one configuration for all its life. [`state::ConfigState`] owns the records on disk and decides
//! which one that is. The [`Controller`] feeds it what the cluster asks for and how the [`trial`] goes, and asks for a
//! restart whenever the answer changes.

mod agent_handles;
mod checkpoint;
mod controller;
mod diff;
mod metrics;
mod preflight;
mod selection;
mod source;
mod state;
mod status;
mod store;
mod sync;
mod trial;

pub use self::agent_handles::AgentHandles;
pub use self::controller::Controller;
pub use self::diff::diff_route;
pub use self::selection::preview;
pub use self::status::removal_patch;

#[cfg(test)]
mod tests;
