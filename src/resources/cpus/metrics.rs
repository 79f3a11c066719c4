//! The CPU manager's metrics.

use super::state::CpuState;
use crate::metrics::{Counter, Gauge};

pub static REQUESTS: Counter =
    Counter::new("kubelet_cpu_manager_pinning_requests_total", "Containers that asked for exclusive CPUs", &[]);
pub static ERRORS: Counter =
    Counter::new("kubelet_cpu_manager_pinning_errors_total", "Containers that did not get exclusive CPUs", &[]);
static SHARED: Gauge =
    Gauge::new("kubelet_cpu_manager_shared_pool_size_millicores", "The size of the shared pool", &[]);
static EXCLUSIVE: Gauge =
    Gauge::new("kubelet_cpu_manager_exclusive_cpu_allocation_count", "CPUs that are exclusive", &[]);
static PER_NUMA_NODE: Gauge =
    Gauge::new("kubelet_cpu_manager_allocation_per_numa", "Each NUMA node's CPUs that are exclusive", &["numa_node"]);

/// All are zero under the policy `none`, which has no state.
pub fn update(state: Option<&CpuState>) {
    let shared = state.map_or(0, |state| state.shared().0.len());
    let exclusive = state.map(CpuState::exclusive_by_numa_node).unwrap_or_default();
    SHARED.with(&[]).set(1000.0 * shared as f64);
    EXCLUSIVE.with(&[]).set(exclusive.values().sum::<u32>().into());
    for (node, count) in exclusive {
        PER_NUMA_NODE.with(&[&node.to_string()]).set(count.into());
    }
}
