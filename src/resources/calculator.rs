//! Converts requests and limits to cgroup settings: those of a pod's cgroup, and the resources and OOM score that the
//! runtime gives a sandbox or a container.

use std::sync::Arc;

use keelet_config::{Config, SwapBehavior};
use keelet_host::machine::Machine;
use keelet_model::{CPU, Container, ContainerType, MEMORY, Pod, QosClass, ResourceAmounts};

use super::cgroup_limits::{CpuQuota, milli_cpus_to_shares, page_size_name};
use super::memory_qos::MemoryQos;
use super::{CgroupLimits, CgroupManager, ResourceManagers};
use crate::runtime::cri::{HugepageLimit, LinuxContainerResources};

const GUARANTEED_OOM_SCORE_ADJ: i64 = -997;
const BEST_EFFORT_OOM_SCORE_ADJ: i64 = 1000;

/// Holds the facts about the node that cgroup settings depend on. Its methods do no I/O.
#[derive(Default)]
pub struct ResourceCalculator {
    /// The settings of `MemoryQoS` are read from this each time, since their default follows the release.
    config: Option<Arc<Config>>,
    /// The CFS period in microseconds, or `None` if CPU limits are not enforced.
    quota_period: Option<i64>,
    node_memory: i64,
    allocatable_memory: i64,
    page_sizes: Vec<i64>,
    cgroup_v2: bool,
    can_limit_swap: bool,
    /// The bytes of swap that Burstable containers may share.
    node_swap: i64,
    oom_kills_whole_container: bool,
    pod_pids: Option<i64>,
    resource_managers: ResourceManagers,
}

impl ResourceCalculator {
    pub fn new(
        config: &Arc<Config>,
        machine: &Machine,
        allocatable_memory: i64,
        cgroups: &CgroupManager,
        resource_managers: ResourceManagers,
    ) -> Self {
        let kubelet = &config.kubelet;
        Self {
            config: Some(config.clone()),
            allocatable_memory,
            node_swap: if kubelet.memory_swap.swap_behavior == SwapBehavior::LimitedSwap {
                machine.swap_bytes
            } else {
                0
            },
            pod_pids: Some(kubelet.pod_pids_limit).filter(|limit| *limit > 0),
            resource_managers,
            quota_period: kubelet.cpu_cfs_quota.then_some(kubelet.cpu_cfs_quota_period.0.as_micros() as i64),
            node_memory: machine.memory_bytes,
            page_sizes: machine.huge_pages.keys().copied().collect(),
            cgroup_v2: cgroups.is_v2(),
            can_limit_swap: cgroups.can_limit_swap(),
            oom_kills_whole_container: cgroups.is_v2() && !kubelet.single_process_oom_kill,
        }
    }

    /// Returns the limits of a pod's cgroup.
    pub fn pod(&self, pod: &Pod) -> CgroupLimits {
        let requests = pod.requests();
        let mut limits = CgroupLimits {
            cpu_shares: milli_cpus_to_shares(if pod.qos() == QosClass::BestEffort { 0 } else { requests.get(CPU) }),
            cpu_quota: pod.limit(CPU).zip(self.quota_period).map(|(limit, period)| CpuQuota::new(limit, period)),
            memory: pod.limit(MEMORY),
            memory_protection: self.memory_qos().map(|qos| qos.protection(pod.qos(), requests.get(MEMORY))),
            pids: self.pod_pids,
            huge_pages: requests.huge_pages(),
        };
        self.resource_managers.apply_to_pod_cgroup(pod, &mut limits);
        limits
    }

    /// Returns the resources with which a container is created, or to which it is resized.
    pub fn container(&self, pod: &Pod, role: ContainerType, container: &Container) -> LinuxContainerResources {
        let cpu_limit = pod.container_limit(container, CPU);
        let cpu_request = container.resources.requested().0.get(CPU).copied().or(cpu_limit);
        let mut resources =
            self.cpu_and_memory(cpu_request.unwrap_or(0), cpu_limit, pod.container_limit(container, MEMORY));
        resources.oom_score_adj = self.oom_score_adj(pod, role, container);
        self.resource_managers.apply_to_container_cgroup(pod, container, &mut resources);

        if let Some(qos) = self.memory_qos() {
            resources.unified.extend(qos.container_files(pod, container, self.allocatable_memory));
        }
        let mut pages = pod.spec.resources.limited().huge_pages();
        pages.extend(container.resources.limited().huge_pages());
        let limit = |size: &i64| pages.get(size).map_or(0, |bytes| bytes.unsigned_abs());
        resources.hugepage_limits = self
            .page_sizes
            .iter()
            .map(|size| HugepageLimit { page_size: page_size_name(*size), limit: limit(size) })
            .collect();

        match (self.can_limit_swap, self.cgroup_v2) {
            (true, true) => {
                resources.unified.insert("memory.swap.max".into(), self.swap_limit(pod, container).to_string());
            }
            (true, false) => resources.memory_swap_limit_in_bytes = resources.memory_limit_in_bytes,
            (false, _) => {}
        }
        resources
    }

    /// Returns what a pod's containers need together, and the pod's overhead. Runtimes size virtual machines by these.
    pub fn sandbox(&self, pod: &Pod) -> (LinuxContainerResources, LinuxContainerResources) {
        let overhead = ResourceAmounts::of(&pod.spec.overhead);
        let cpu = overhead.0.get(CPU).copied();
        let memory = overhead.0.get(MEMORY).copied();
        let overhead = if overhead.0.is_empty() {
            LinuxContainerResources::default()
        } else {
            self.cpu_and_memory(cpu.unwrap_or(0), cpu, memory)
        };
        (
            self.cpu_and_memory(
                pod.requests_without_overhead().get(CPU),
                pod.limit_without_overhead(CPU),
                pod.limit_without_overhead(MEMORY),
            ),
            overhead,
        )
    }

    fn memory_qos(&self) -> Option<MemoryQos> {
        MemoryQos::of(self.config.as_ref()?, self.cgroup_v2)
    }

    fn cpu_and_memory(
        &self,
        cpu_request: i64,
        cpu_limit: Option<i64>,
        memory_limit: Option<i64>,
    ) -> LinuxContainerResources {
        LinuxContainerResources {
            cpu_shares: milli_cpus_to_shares(cpu_request),
            cpu_period: self.quota_period.unwrap_or(0),
            cpu_quota: cpu_limit.zip(self.quota_period).map_or(0, |(limit, period)| CpuQuota::new(limit, period).time),
            memory_limit_in_bytes: memory_limit.unwrap_or(0),
            unified: self
                .oom_kills_whole_container
                .then(|| ("memory.oom.group".into(), "1".into()))
                .into_iter()
                .collect(),
            ..LinuxContainerResources::default()
        }
    }

    /// Only a Burstable container that may outgrow its memory request gets swap. Its share of the node's swap equals
    /// its request's share of the node's memory.
    fn swap_limit(&self, pod: &Pod, container: &Container) -> i64 {
        let request = container.resources.requested().get(MEMORY);
        let may_swap = pod.qos() == QosClass::Burstable
            && !pod.is_critical()
            && request != container.resources.limited().get(MEMORY);
        if may_swap { (self.node_swap as f64 * (request as f64 / self.node_memory as f64).min(1.0)) as i64 } else { 0 }
    }

    /// The more of the node's memory a Burstable container requests, the later the OOM killer chooses it.
    fn oom_score_adj(&self, pod: &Pod, role: ContainerType, container: &Container) -> i64 {
        if pod.qos() == QosClass::Guaranteed
            || (pod.is_critical() && pod.spec.priority_class_name == "system-node-critical")
        {
            return GUARANTEED_OOM_SCORE_ADJ;
        }
        if pod.qos() == QosClass::BestEffort {
            return BEST_EFFORT_OOM_SCORE_ADJ;
        }
        let request = |container: &Container| container.resources.requested().get(MEMORY);
        // A sidecar must not be killed before the containers that it serves.
        let smallest_main_request =
            pod.spec.containers.iter().map(request).min().filter(|_| role == ContainerType::Sidecar);
        let effective_request =
            request(container).max(smallest_main_request.unwrap_or(0)).saturating_add(share_of_pod_request(pod));
        let score = BEST_EFFORT_OOM_SCORE_ADJ - effective_request.saturating_mul(1000) / self.node_memory.max(1);
        score.clamp(BEST_EFFORT_OOM_SCORE_ADJ + GUARANTEED_OOM_SCORE_ADJ, BEST_EFFORT_OOM_SCORE_ADJ - 1)
    }
}

/// Returns each container's equal share of the memory that the pod requests beyond its containers' requests.
fn share_of_pod_request(pod: &Pod) -> i64 {
    let containers = pod.spec.containers.len() + pod.spec.init_containers.len();
    (pod.requests_without_overhead().get(MEMORY) - pod.container_requests().get(MEMORY)).max(0)
        / containers.max(1) as i64
}

#[cfg(test)]
mod tests {
    use super::*;

    fn container_resources(resource_calculator: &ResourceCalculator, spec: &str) -> Vec<LinuxContainerResources> {
        let pod = Pod::sample(spec);
        pod.containers().map(|(role, container)| resource_calculator.container(&pod, role, container)).collect()
    }

    #[test]
    fn oom_scores_follow_class_and_request() {
        let resource_calculator = ResourceCalculator { node_memory: 1000, ..ResourceCalculator::default() };
        let scores = |spec| {
            container_resources(&resource_calculator, spec)
                .iter()
                .map(|resources| resources.oom_score_adj)
                .collect::<Vec<_>>()
        };
        assert_eq!(scores("containers: [{}]"), [1000]);
        assert_eq!(scores("containers: [{resources: {limits: {cpu: 1, memory: 9}}}]"), [-997]);
        assert_eq!(scores("{priority: 2000001000, priorityClassName: system-node-critical, containers: [{}]}"), [-997]);
        let mixed = "initContainers: [{}, {restartPolicy: Always}]\n\
            containers: [{resources: {requests: {memory: 250}}}, {resources: {requests: {memory: 1k}}}]";
        assert_eq!(scores(mixed), [999, 750, 750, 3]);
        assert_eq!(scores("{resources: {requests: {memory: 200}}, containers: [{}, {}]}"), [900, 900]);
    }

    #[test]
    fn cgroup_v2_gets_no_swap_and_a_whole_container_kill() {
        let resource_calculator = ResourceCalculator {
            cgroup_v2: true,
            can_limit_swap: true,
            oom_kills_whole_container: true,
            quota_period: Some(100_000),
            ..ResourceCalculator::default()
        };
        let resources =
            container_resources(&resource_calculator, "containers: [{resources: {limits: {cpu: 500m}}}]").remove(0);
        assert_eq!((resources.cpu_shares, resources.cpu_quota), (512, 50_000));
        assert_eq!(
            serde_json::json!(resources.unified),
            serde_json::json!({"memory.oom.group": "1", "memory.swap.max": "0"})
        );
    }
}
