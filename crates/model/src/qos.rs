//! A pod's quality of service (QoS) class.

use crate::{CPU, MEMORY, Pod, ResourceAmounts, ResourceRequirements};

/// The QoS classes, ordered from the least protected to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum QosClass {
    BestEffort,
    Burstable,
    Guaranteed,
}

impl Pod {
    /// Computes the class from CPU and memory. Pod-level resources, if there are any, replace the containers'.
    pub fn qos(&self) -> QosClass {
        let bounds = |requests: ResourceAmounts, limits: ResourceAmounts| {
            [CPU, MEMORY].map(|name| (requests.get(name), limits.get(name)))
        };
        let pairs: Vec<(i64, i64)> = if self.spec.resources == ResourceRequirements::default() {
            self.non_ephemeral_containers()
                .flat_map(|(_, container)| bounds(container.resources.requested(), container.resources.limited()))
                .collect()
        } else {
            bounds(self.requests_without_overhead(), self.spec.resources.limited()).into()
        };
        // The API server compares before it rounds, so `0.1Gi` is less than `107374183`.
        let differs_by_a_fraction = |level: &ResourceRequirements| {
            level.requests.get(MEMORY).zip(level.limits.get(MEMORY)).is_some_and(|(request, limit)| request != limit)
        };
        let is_inexact = if self.spec.resources == ResourceRequirements::default() {
            self.non_ephemeral_containers().any(|(_, container)| differs_by_a_fraction(&container.resources))
        } else {
            differs_by_a_fraction(&self.spec.resources)
        };
        if pairs.iter().all(|pair| *pair == (0, 0)) {
            QosClass::BestEffort
        } else if !is_inexact && pairs.iter().all(|(request, limit)| request == limit && *limit > 0) {
            QosClass::Guaranteed
        } else {
            QosClass::Burstable
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn qos_classes_follow_cpu_and_memory() {
        let qos = |spec| Pod::sample(spec).qos();
        let nearly = "containers: [{resources: {requests: {memory: 0.1Gi}, limits: {cpu: 1, memory: 107374183}}}]";
        assert_eq!(qos(nearly), QosClass::Burstable);
        assert_eq!(
            qos("containers: [{resources: {requests: {ephemeral-storage: 1Gi, cpu: 0}}}]"),
            QosClass::BestEffort
        );
        assert_eq!(qos("containers: [{resources: {limits: {cpu: 1, memory: 1Gi}}}]"), QosClass::Guaranteed);
        assert_eq!(qos("containers: [{resources: {limits: {cpu: 1, memory: 1Gi}}}, {}]"), QosClass::Burstable);
        assert_eq!(qos("{resources: {limits: {cpu: 1, memory: 1Gi}}, containers: [{}]}"), QosClass::Guaranteed);
    }
}
