//! The node's resources: how much there is, and the cgroups and limits that share it out.

mod capacity;
mod cgroups;
mod container;
mod limits;

pub use capacity::Capacity;
pub use cgroups::Cgroups;
pub use container::Sizing;
