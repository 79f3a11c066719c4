//! Garbage collection: of unused images, of containers' logs, of the offline cache and of keelet's own heap.

pub mod container_logs;
pub mod heap;
pub mod images;
pub mod offline_cache;
