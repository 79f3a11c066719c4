//! The kinds of storage that outlive a pod, each behind the traits of [`interface`].
//!
//! To add a kind, implement those traits for its source type in a new folder, and name it in [`registry`].
//! Every operation looks at the node first, so it can be repeated, and undone, after being cut short at any point.

pub mod context;
pub mod csi;
mod fc;
mod flex;
pub mod host;
pub mod interface;
mod iscsi;
mod local;
mod nfs;
pub mod node_scan;
pub mod paths;
mod rbd;
pub mod registry;
pub mod util;
