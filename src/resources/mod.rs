//! The node's resources: how much there is, the cgroups and limits that share it out, and what is used.

mod capacity;
mod cgroup_stats;
mod cgroups;
pub mod checkpoint;
mod container;
mod cpus;
pub mod devices;
pub mod kernel;
mod limits;

pub use self::capacity::Capacity;
pub use self::cgroup_stats::Gauge;
pub use self::cgroups::Cgroups;
pub use self::container::Sizing;
pub use self::cpus::Cpus;
pub use self::limits::Limits;
