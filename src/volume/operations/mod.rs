//! The operations on one volume, in the order of a set-up. The reconciler chooses them, and they call the volume's
//! plugin.
//!
//! | Module | Sets up | Tears down |
//! |---|---|---|
//! | [`attach_detach`] | The entry in `volumesInUse`, then the attachment | After the global mount has gone |
//! | [`mount_device`] | The device and the global mount | After the last pod |
//! | [`mount_volume`] | One pod's mount, then [`fs_group`] and [`expand`] | After the pod's containers |

pub mod attach_detach;
mod expand;
mod fs_group;
pub mod mount_device;
pub mod mount_volume;
