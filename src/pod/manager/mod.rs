//! The pod manager knows all pods. It admits them, gives each a worker, and finds orphans.
//!
//! [`machine`] decides, and [`task`] feeds it with events and performs its effects.

pub mod event;
pub mod machine;
mod mirrors;
mod source_pods;
mod task;
mod workers;

pub use self::task::ManagerTask;
