//! `kubectl keelet config`. A roll-out keeps no state but the Nodes' labels, so the same command resumes it.

pub mod diff;
mod fleet;
pub mod rollout;
mod state;
pub mod undo;
