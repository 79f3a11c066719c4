//! The volumes of pods.
//!
//! A pod's worker calls [`volume_manager`], which starts a [`pod_sync`] task for each volume of the pod. That task sets
//! up the volumes that end with the pod itself: [`empty_dir`], [`host_path`] and [`projected`]. For any other volume,
//! [`resolve`] makes a request to the [`reconciler`], which decides on the [`operations`] and performs them through one
//! of the [`plugins`].

mod api_objects;
mod atomic_writer;
pub mod backing_storage;
mod empty_dir;
mod error;
mod expansion;
#[cfg(test)]
mod fuzz;
mod host_path;
mod metrics;
mod mount_request;
mod mounted;
mod node_affinity;
mod operations;
mod plugins;
mod pod_dirs;
mod pod_sync;
mod projected;
mod reconciler;
mod record;
mod resolve;
mod selinux;
mod spec;
pub mod stats;
pub mod sub_path;
mod volume_manager;
mod volumes_in_use;

pub use self::mounted::MountedVolumes;
pub use self::volume_manager::{PodVolumesHandle, VolumeManager};
pub use self::volumes_in_use::{NodeStatusLink, VolumesInUse};
