//! What several plugins have in common.

pub mod block_device;
pub mod filesystem;
pub mod mount_util;
pub mod multipath;
pub mod validation;
