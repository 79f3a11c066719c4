//! Statistics of the node and its pods, for the stats and metrics endpoints and for eviction. Nothing is collected
//! until someone asks.

mod cadvisor;
mod exposition;
mod kubelet_metrics;
mod measurement_cache;
mod pod_counts;
mod process_metrics;
mod provider;
mod resource_metrics;
mod runtime_usage;
mod sandbox_files;
mod storage;
mod storage_usage;
mod summary;
mod summary_api;

pub use self::measurement_cache::Freshness;
pub use self::process_metrics::{process_metrics, process_start_metric};
pub use self::provider::StatsProvider;
pub use self::storage_usage::PodStorageUsage;
#[cfg(test)]
pub use self::storage_usage::VolumeUsage;
