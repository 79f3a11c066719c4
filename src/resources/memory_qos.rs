//! The gate `MemoryQoS`: cgroup v2 protects the memory that pods have requested, and slows a container near its limit.

use keelet_config::{Config, MemoryReservationPolicy};
use keelet_model::{Container, MEMORY, Pod, QosClass};

/// The bytes of a cgroup that the kernel never reclaims (`min`), or only as a last resort (`low`).
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct MemoryProtection {
    pub min: i64,
    pub low: i64,
}

#[derive(Clone, Copy)]
pub struct MemoryQos {
    policy: MemoryReservationPolicy,
    throttling_factor: f64,
}

impl MemoryQos {
    /// Returns `None` if the gate is off, or the node has cgroup v1.
    pub fn of(config: &Config, is_cgroup_v2: bool) -> Option<Self> {
        let policy = config.memory_qos().filter(|_| is_cgroup_v2)?;
        Some(Self { policy, throttling_factor: config.kubelet.memory_throttling_factor })
    }

    /// Returns the protection of a cgroup whose pods are of this class and request `bytes`.
    pub fn protection(self, qos: QosClass, bytes: i64) -> MemoryProtection {
        match self.policy {
            MemoryReservationPolicy::None => MemoryProtection::default(),
            MemoryReservationPolicy::TieredReservation if qos != QosClass::Guaranteed => {
                MemoryProtection { min: 0, low: bytes }
            }
            _ => MemoryProtection { min: bytes, low: 0 },
        }
    }

    /// Returns a container's control files. One without a limit is slowed near the node's `allocatable` memory.
    pub fn container_files(self, pod: &Pod, container: &Container, allocatable: i64) -> Vec<(String, String)> {
        let request = container.resources.requested().get(MEMORY);
        let limit = pod.container_limit(container, MEMORY).unwrap_or(allocatable);
        let page = rustix::param::page_size() as i64;
        let high = request.saturating_add(((limit - request) as f64 * self.throttling_factor) as i64) / page * page;
        // A resize may have removed the gap between request and limit, so an earlier value is undone.
        let high = if high > request && limit > request { high.to_string() } else { "max".into() };
        let mut files = self.protection(pod.qos(), request).files();
        files.push(("memory.high".into(), high));
        files
    }
}

impl MemoryProtection {
    pub fn files(self) -> Vec<(String, String)> {
        vec![("memory.min".into(), self.min.to_string()), ("memory.low".into(), self.low.to_string())]
    }

    pub fn systemd_properties(self) -> [(&'static str, u64); 2] {
        [("MemoryMin", self.min.unsigned_abs()), ("MemoryLow", self.low.unsigned_abs())]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_container_is_protected_by_its_policy_and_slowed_below_its_limit() {
        let files = |policy, resources: &str| {
            let pod = Pod::sample(&format!("containers: [{{resources: {{{resources}}}}}]"));
            let files =
                MemoryQos { policy, throttling_factor: 0.5 }.container_files(&pod, &pod.spec.containers[0], 9 << 20);
            files.into_iter().map(|(_, value)| value).collect::<Vec<_>>().join(" ")
        };
        let burstable = "requests: {memory: 1Mi}, limits: {memory: 3Mi}";
        assert_eq!(files(MemoryReservationPolicy::None, burstable), "0 0 2097152");
        assert_eq!(files(MemoryReservationPolicy::TieredReservation, burstable), "0 1048576 2097152");
        assert_eq!(files(MemoryReservationPolicy::HardReservation, "requests: {memory: 1Mi}"), "1048576 0 5242880");
        assert_eq!(files(MemoryReservationPolicy::TieredReservation, "limits: {memory: 1Mi, cpu: 1}"), "1048576 0 max");
    }
}
