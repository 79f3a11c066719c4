//! The limits of a pod's cgroup, and the limits, CPUs and OOM score that the runtime gives a container.

use std::sync::Arc;

use keelet_config::{KubeletConfig, SwapBehavior};
use keelet_host::machine::Machine;
use keelet_model::{Amounts, CPU, Container, MEMORY, Pod, QosClass, Role};

use super::limits::{Quota, page_size_name, shares};
use super::{CgroupManager, CpuManager, Limits};
use crate::runtime::wire::{HugepageLimit, LinuxContainerResources};

const PROTECTED_SCORE: i64 = -997;
const FIRST_TO_DIE_SCORE: i64 = 1000;

#[derive(Default)]
pub struct ResourceCalculator {
    /// In microseconds. `None` if CPU limits are not enforced.
    quota_period: Option<i64>,
    node_memory: i64,
    page_sizes: Vec<i64>,
    cgroup_v2: bool,
    can_limit_swap: bool,
    /// What Burstable containers may share.
    swap: i64,
    oom_kills_whole_container: bool,
    pod_pids: Option<i64>,
    cpus: Option<Arc<CpuManager>>,
}

impl ResourceCalculator {
    pub fn new(config: &KubeletConfig, machine: &Machine, cgroups: &CgroupManager, cpus: Arc<CpuManager>) -> Self {
        Self {
            swap: if config.memory_swap.swap_behavior == SwapBehavior::LimitedSwap { machine.swap_bytes } else { 0 },
            pod_pids: Some(config.pod_pids_limit).filter(|limit| *limit > 0),
            cpus: Some(cpus),
            quota_period: config.cpu_cfs_quota.then_some(config.cpu_cfs_quota_period.0.as_micros() as i64),
            node_memory: machine.memory_bytes,
            page_sizes: machine.huge_pages.keys().copied().collect(),
            cgroup_v2: cgroups.is_v2(),
            can_limit_swap: cgroups.can_limit_swap(),
            oom_kills_whole_container: cgroups.is_v2() && !config.single_process_oom_kill,
        }
    }

    /// A quota would only throttle a pod that has CPUs of its own.
    pub fn pod(&self, pod: &Pod) -> Limits {
        let has_own_cpus = self.cpus.as_ref().is_some_and(|cpus| cpus.has_exclusive(&pod.meta.uid));
        let requests = pod.requests();
        let period = self.quota_period.filter(|_| !has_own_cpus);
        Limits {
            cpu_shares: shares(if pod.qos() == QosClass::BestEffort { 0 } else { requests.get(CPU) }),
            cpu_quota: pod.limit(CPU).zip(period).map(|(limit, period)| Quota::new(limit, period)),
            memory: pod.limit(MEMORY),
            pids: self.pod_pids,
            huge_pages: requests.huge_pages(),
        }
    }

    pub fn container(&self, pod: &Pod, role: Role, container: &Container) -> LinuxContainerResources {
        let cpu_limit = pod.limit_of(container, CPU);
        let cpu_request = container.resources.requested().0.get(CPU).copied().or(cpu_limit);
        let mut resources = self.basic(cpu_request.unwrap_or(0), cpu_limit, pod.limit_of(container, MEMORY));
        resources.oom_score_adj = self.oom_score(pod, role, container);
        if let Some(cpus) = &self.cpus {
            let own = cpus.exclusive(&pod.meta.uid, &container.name).inspect(|_| resources.cpu_quota = -1);
            resources.cpuset_cpus = own.unwrap_or_else(|| cpus.shared()).to_string();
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
                drop(resources.unified.insert("memory.swap.max".into(), self.swap_of(pod, container).to_string()))
            }
            (true, false) => resources.memory_swap_limit_in_bytes = resources.memory_limit_in_bytes,
            (false, _) => {}
        }
        resources
    }

    /// What the containers need together, and the overhead. Runtimes size virtual machines by these.
    pub fn sandbox(&self, pod: &Pod) -> (LinuxContainerResources, LinuxContainerResources) {
        let overhead = Amounts::of(&pod.spec.overhead);
        let cpu = overhead.0.get(CPU).copied();
        let memory = overhead.0.get(MEMORY).copied();
        let overhead = if overhead.0.is_empty() {
            LinuxContainerResources::default()
        } else {
            self.basic(cpu.unwrap_or(0), cpu, memory)
        };
        (self.basic(pod.own_requests().get(CPU), pod.own_limit(CPU), pod.own_limit(MEMORY)), overhead)
    }

    fn basic(&self, cpu_request: i64, cpu_limit: Option<i64>, memory_limit: Option<i64>) -> LinuxContainerResources {
        LinuxContainerResources {
            cpu_shares: shares(cpu_request),
            cpu_period: self.quota_period.unwrap_or(0),
            cpu_quota: cpu_limit.zip(self.quota_period).map_or(0, |(limit, period)| Quota::new(limit, period).time),
            memory_limit_in_bytes: memory_limit.unwrap_or(0),
            unified: self
                .oom_kills_whole_container
                .then(|| ("memory.oom.group".into(), "1".into()))
                .into_iter()
                .collect(),
            ..LinuxContainerResources::default()
        }
    }

    /// Only a container that may outgrow its request gets swap: the share of it that its request is of the memory.
    fn swap_of(&self, pod: &Pod, container: &Container) -> i64 {
        let request = container.resources.requested().get(MEMORY);
        let may_swap = pod.qos() == QosClass::Burstable
            && !pod.is_critical()
            && request != container.resources.limited().get(MEMORY);
        if may_swap { (self.swap as f64 * (request as f64 / self.node_memory as f64).min(1.0)) as i64 } else { 0 }
    }

    /// The more of the node's memory a Burstable container requests, the later it dies.
    fn oom_score(&self, pod: &Pod, role: Role, container: &Container) -> i64 {
        if pod.qos() == QosClass::Guaranteed
            || (pod.is_critical() && pod.spec.priority_class_name == "system-node-critical")
        {
            return PROTECTED_SCORE;
        }
        if pod.qos() == QosClass::BestEffort {
            return FIRST_TO_DIE_SCORE;
        }
        let request = |container: &Container| container.resources.requested().get(MEMORY);
        // A sidecar must not die before the containers that it serves.
        let served = pod.spec.containers.iter().map(request).min().filter(|_| role == Role::Sidecar);
        let counted = request(container).max(served.unwrap_or(0)).saturating_add(share_of_pod_request(pod));
        let score = FIRST_TO_DIE_SCORE - counted.saturating_mul(1000) / self.node_memory.max(1);
        score.clamp(FIRST_TO_DIE_SCORE + PROTECTED_SCORE, FIRST_TO_DIE_SCORE - 1)
    }
}

/// Memory that the pod requests as a whole, and no container does, is split evenly.
fn share_of_pod_request(pod: &Pod) -> i64 {
    let containers = pod.spec.containers.len() + pod.spec.init_containers.len();
    (pod.own_requests().get(MEMORY) - pod.container_requests().get(MEMORY)).max(0) / containers.max(1) as i64
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sized(resource_calculator: &ResourceCalculator, spec: &str) -> Vec<LinuxContainerResources> {
        let pod = Pod::sample(spec);
        pod.containers().map(|(role, container)| resource_calculator.container(&pod, role, container)).collect()
    }

    #[test]
    fn oom_scores_follow_class_and_request() {
        let resource_calculator = ResourceCalculator { node_memory: 1000, ..ResourceCalculator::default() };
        let scores = |spec| sized(&resource_calculator, spec).iter().map(|one| one.oom_score_adj).collect::<Vec<_>>();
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
        let resources = sized(&resource_calculator, "containers: [{resources: {limits: {cpu: 500m}}}]").remove(0);
        assert_eq!((resources.cpu_shares, resources.cpu_quota), (512, 50_000));
        assert_eq!(
            serde_json::json!(resources.unified),
            serde_json::json!({"memory.oom.group": "1", "memory.swap.max": "0"})
        );
    }
}
