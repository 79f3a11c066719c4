//! Eviction: of pods while the node is under memory, disk or PID pressure, and of pods that exceed their own limits on
//! ephemeral storage.

mod evict;
mod local_storage;
mod manager;
pub mod pressure;
mod ranking;

pub use self::manager::EvictionManager;
