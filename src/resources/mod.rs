//! The node's resources: how much there is, the cgroups and limits that share it out, and what is used.

mod capacity;
mod cgroups;
pub mod checkpoint;
mod container;
mod cpus;
pub mod devices;
mod gauge;
pub mod kernel;
mod limits;

pub use capacity::Capacity;
pub use cgroups::Cgroups;
pub use container::Sizing;
pub use cpus::Cpus;
pub use gauge::Gauge;
pub use limits::Limits;
