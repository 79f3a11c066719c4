//! The node's resources: its capacity, the cgroups and limits that divide it among pods, and the managers that give
//! containers exclusive CPUs, pinned memory and devices.

mod cache_reclaim;
mod calculator;
mod capacity;
mod cgroup_limits;
mod cgroup_manager;
mod cgroup_name;
mod cgroup_stats;
pub mod checkpoint;
mod cpus;
pub mod devices;
pub mod dra;
mod health;
pub mod kernel_tunables;
mod manager;
mod managers;
pub mod memory;
mod memory_qos;
mod static_policy;
mod topology;

pub use self::calculator::ResourceCalculator;
pub use self::capacity::Capacity;
pub use self::cgroup_limits::CgroupLimits;
pub use self::cgroup_manager::{CgroupManager, QosRequests};
pub use self::cgroup_stats::{CgroupStats, MemoryStats, PsiData};
pub use self::cpus::CpuManager;
pub use self::health::{DeviceHealth, HealthWatch};
pub use self::manager::{AllocationError, ApplyError, ContainerContext, ResourceManager};
pub use self::managers::ResourceManagers;
pub use self::topology::TopologyManager;
