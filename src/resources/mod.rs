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
mod manager;

pub use self::capacity::Capacity;
pub use self::cgroup_stats::CgroupStats;
pub use self::cgroups::CgroupManager;
pub use self::container::ResourceCalculator;
pub use self::cpus::CpuManager;
pub use self::limits::Limits;
pub use self::manager::{AllocationError, ResourceManager, ResourceManagers};
