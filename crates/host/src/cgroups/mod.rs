//! Control groups, in version 1 or 2.

pub mod cgroupfs;
pub mod memory_notifier;
pub mod reader;
