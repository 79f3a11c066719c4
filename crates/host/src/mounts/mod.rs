//! Mounts: reading the mount table, mounting and unmounting, and entering the host's mount namespace.

mod mountinfo;
pub mod namespace;
mod operations;

pub use self::mountinfo::{Mount, at, below, has_own_filesystem, table};
pub use self::operations::{bind, bind_open, ensure_shared, force_unmount, mount_virtual, unmount, unmount_inside};
