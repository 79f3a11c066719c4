//! Block devices, and what is stored on them.

pub mod devices;
pub mod superblocks;
