//! The requests and limits of a whole pod, computed from those of its containers.

use std::collections::BTreeMap;

use crate::{CPU, Container, ContainerType, Pod, Quantity, ResourceAmounts, ResourceList, ResourceRequirements};

type ListOf = fn(&ResourceRequirements) -> BTreeMap<&String, &Quantity>;

impl Pod {
    /// Returns what the containers request together, without pod-level resources and overhead.
    pub fn container_requests(&self) -> ResourceAmounts {
        self.peak_total(ResourceRequirements::effective_requests)
    }

    /// Returns the pod-level requests where the spec has them, and otherwise the containers'. Overhead is left out.
    pub fn requests_without_overhead(&self) -> ResourceAmounts {
        let mut requests = self.container_requests();
        for (name, limit) in self.spec.resources.limited().0 {
            requests.0.entry(name).or_insert(limit);
        }
        requests.0.extend(ResourceAmounts::of(&self.spec.resources.requests).0);
        requests
    }

    /// Returns what the pod takes of the node's allocatable resources, including overhead.
    pub fn requests(&self) -> ResourceAmounts {
        let mut requests = self.requests_without_overhead();
        requests.add(&ResourceAmounts::of(&self.spec.overhead));
        requests
    }

    /// Returns [`Self::requests`] for the pod's status, which keeps fractions of a byte as the spec has them.
    pub fn exact_requests(&self) -> ResourceList {
        let mut exact = self.peak_milli(ResourceRequirements::effective_requests);
        for (name, limit) in &self.spec.resources.limits {
            exact.entry(name).or_insert(limit.exact_milli());
        }
        exact.extend(self.spec.resources.requests.iter().map(|(name, request)| (name, request.exact_milli())));
        let mut requests = self.requests().to_list();
        for (name, milli) in exact {
            let total = milli + self.spec.overhead.get(name).map_or(0, Quantity::exact_milli);
            if let Some(total) = i64::try_from(total).ok().filter(|total| total % 1000 != 0) {
                requests.insert(name.clone(), Quantity::from_milli(total));
            }
        }
        requests
    }

    /// Returns the pod's limit without overhead. A pod has one only if it sets one, or if every container does.
    pub fn limit_without_overhead(&self, name: &str) -> Option<i64> {
        let of_pod = Some(self.spec.resources.limited().get(name)).filter(|limit| *limit > 0);
        let all_limited =
            self.non_ephemeral_containers().all(|(_, container)| container.resources.limited().get(name) > 0);
        of_pod.or_else(|| self.sum_of_container_limits(name).filter(|_| all_limited))
    }

    /// Returns the pod's limit, including overhead.
    pub fn limit(&self, name: &str) -> Option<i64> {
        Some(self.limit_without_overhead(name)?.saturating_add(ResourceAmounts::of(&self.spec.overhead).get(name)))
    }

    /// Returns all limits that the pod has as a whole, including overhead.
    pub fn limits(&self) -> ResourceAmounts {
        let mut limits = self.requests();
        limits.0.retain(|name, amount| self.limit(name).map(|limit| *amount = limit).is_some());
        limits
    }

    /// Adds up the containers' limits. A container without a limit counts as 0.
    pub fn sum_of_container_limits(&self, name: &str) -> Option<i64> {
        Some(self.peak_total(ResourceRequirements::effective_limits).get(name)).filter(|limit| *limit > 0)
    }

    /// Returns a container's limit, or else the pod-level limit.
    pub fn container_limit(&self, container: &Container, name: &str) -> Option<i64> {
        [&container.resources, &self.spec.resources]
            .iter()
            .map(|level| level.limited().get(name))
            .find(|limit| *limit > 0)
    }

    pub(crate) fn non_ephemeral_containers(&self) -> impl Iterator<Item = (ContainerType, &Container)> {
        self.containers().filter(|(role, _)| *role != ContainerType::Ephemeral)
    }

    /// Returns the highest total at any one time: that of all long-running containers, or that of one init container
    /// and the sidecars before it. Only the total is rounded, as in the scheduler, so ten times `0.1Gi` fit into `1Gi`.
    fn peak_total(&self, list: ListOf) -> ResourceAmounts {
        let rounded = |(name, milli): (&String, i128)| {
            let amount = if name == CPU { milli } else { (milli + 999) / 1000 };
            (name.clone(), amount.try_into().unwrap_or(i64::MAX))
        };
        ResourceAmounts(self.peak_milli(list).into_iter().map(rounded).collect())
    }

    fn peak_milli(&self, list: ListOf) -> BTreeMap<&String, i128> {
        let mut long_running: BTreeMap<&String, i128> = BTreeMap::new();
        let mut peak: BTreeMap<&String, i128> = BTreeMap::new();
        for (role, container) in self.non_ephemeral_containers() {
            for (name, quantity) in list(&container.resources) {
                let together = long_running.get(name).unwrap_or(&0) + quantity.exact_milli();
                let most = peak.entry(name).or_default();
                *most = together.max(*most);
                if role != ContainerType::Init {
                    long_running.insert(name, together);
                }
            }
        }
        peak
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{MEMORY, QosClass};

    #[test]
    fn a_pod_needs_its_peak_and_its_overhead() {
        let pod = Pod::sample(
            "overhead: {cpu: 10m, memory: 1}\n\
             initContainers:\n\
             - {restartPolicy: Always, resources: {limits: {cpu: 100m, memory: 10}}}\n\
             - {resources: {limits: {cpu: 1, memory: 5}}}\n\
             containers: [{resources: {requests: {cpu: 200m}, limits: {memory: 20}}}]",
        );
        assert_eq!((pod.requests().get(CPU), pod.requests().get(MEMORY)), (1110, 31));
        assert_eq!((pod.limit(CPU), pod.limit(MEMORY), pod.qos()), (None, Some(31), QosClass::Burstable));
    }

    #[test]
    fn fractions_of_a_byte_are_added_before_they_are_rounded_up() {
        let tenths = |count| {
            let containers = vec!["{resources: {limits: {memory: 0.1Gi}}}"; count].join(", ");
            let pod = Pod::sample(&format!("containers: [{containers}]"));
            (pod.requests().get(MEMORY), pod.limit(MEMORY))
        };
        let one_tenth = Pod::sample("containers: [{resources: {limits: {memory: 0.1Gi}}}]");
        assert_eq!(one_tenth.exact_requests()[MEMORY].to_string(), "107374182400m");
        // The API server stores 0.1Gi as 107374182400m.
        assert_eq!([tenths(1), tenths(10)], [(107_374_183, Some(107_374_183)), (1 << 30, Some(1 << 30))]);
    }
}
