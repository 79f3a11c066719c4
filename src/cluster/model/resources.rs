//! What a pod requests and is limited to, and its class of service.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Container, Pod, Role};
use crate::config::Quantity;

pub const CPU: &str = "cpu";
pub const MEMORY: &str = "memory";
pub const STORAGE: &str = "ephemeral-storage";
pub const PODS: &str = "pods";
pub const HUGE_PAGES: &str = "hugepages-";

pub type ResourceList = BTreeMap<String, Quantity>;

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct Requirements {
    pub requests: ResourceList,
    pub limits: ResourceList,
}

impl Requirements {
    /// A missing request defaults to the limit.
    pub fn requested(&self) -> Amounts {
        Amounts::of(self.limits.iter().chain(&self.requests))
    }

    pub fn limited(&self) -> Amounts {
        Amounts::of(&self.limits)
    }
}

/// Resources as plain numbers: thousandths for CPU, whole units for all others.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Amounts(pub BTreeMap<String, i64>);

impl Amounts {
    pub fn of<'a>(list: impl IntoIterator<Item = (&'a String, &'a Quantity)>) -> Self {
        let amount = |name: &str, quantity: &Quantity| if name == CPU { quantity.milli() } else { quantity.value() };
        Self(list.into_iter().map(|(name, quantity)| (name.clone(), amount(name, quantity))).collect())
    }

    pub fn get(&self, name: &str) -> i64 {
        self.0.get(name).copied().unwrap_or(0)
    }

    pub fn add(&mut self, other: &Self) {
        self.combine(other, i64::saturating_add);
    }

    /// Page size in bytes, to the bytes wanted in such pages.
    pub fn huge_pages(&self) -> BTreeMap<i64, i64> {
        let sized = |(name, bytes): (&String, &i64)| {
            Some((name.strip_prefix(HUGE_PAGES)?.parse::<Quantity>().ok()?.value(), *bytes))
        };
        self.0.iter().filter_map(sized).collect()
    }

    fn combine(&mut self, other: &Self, how: fn(i64, i64) -> i64) {
        for (name, amount) in &other.0 {
            self.0.insert(name.clone(), how(self.get(name), *amount));
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Qos {
    BestEffort,
    Burstable,
    Guaranteed,
}

impl Pod {
    pub fn container_requests(&self) -> Amounts {
        self.peak(Requirements::requested)
    }

    /// What its containers request, or the pod as a whole where it says so. Without overhead.
    pub fn own_requests(&self) -> Amounts {
        let mut requests = self.container_requests();
        for (name, limit) in self.spec.resources.limited().0 {
            requests.0.entry(name).or_insert(limit);
        }
        requests.0.extend(Amounts::of(&self.spec.resources.requests).0);
        requests
    }

    /// What it takes of the node.
    pub fn requests(&self) -> Amounts {
        let mut requests = self.own_requests();
        requests.add(&Amounts::of(&self.spec.overhead));
        requests
    }

    /// A pod has a limit only if it sets one, or every container does. Without overhead.
    pub fn own_limit(&self, name: &str) -> Option<i64> {
        let of_pod = Some(self.spec.resources.limited().get(name)).filter(|limit| *limit > 0);
        let all_limited = self.sized_containers().all(|(_, container)| container.resources.limited().get(name) > 0);
        of_pod.or_else(|| Some(self.peak(Requirements::limited).get(name)).filter(|limit| all_limited && *limit > 0))
    }

    pub fn limit(&self, name: &str) -> Option<i64> {
        Some(self.own_limit(name)?.saturating_add(Amounts::of(&self.spec.overhead).get(name)))
    }

    /// The sum of those limits that its containers have. The others count as none.
    pub fn summed_limit(&self, name: &str) -> Option<i64> {
        Some(self.peak(Requirements::limited).get(name)).filter(|limit| *limit > 0)
    }

    /// A container's limit, else that of the pod as a whole.
    pub fn limit_of(&self, container: &Container, name: &str) -> Option<i64> {
        [&container.resources, &self.spec.resources]
            .iter()
            .map(|level| level.limited().get(name))
            .find(|limit| *limit > 0)
    }

    pub fn qos(&self) -> Qos {
        let bounds =
            |requests: Amounts, limits: Amounts| [CPU, MEMORY].map(|name| (requests.get(name), limits.get(name)));
        let pairs: Vec<(i64, i64)> = if self.spec.resources == Requirements::default() {
            self.sized_containers()
                .flat_map(|(_, one)| bounds(one.resources.requested(), one.resources.limited()))
                .collect()
        } else {
            bounds(self.own_requests(), self.spec.resources.limited()).into()
        };
        if pairs.iter().all(|pair| *pair == (0, 0)) {
            Qos::BestEffort
        } else if pairs.iter().all(|(request, limit)| request == limit && *limit > 0) {
            Qos::Guaranteed
        } else {
            Qos::Burstable
        }
    }

    fn sized_containers(&self) -> impl Iterator<Item = (Role, &Container)> {
        self.containers().filter(|(role, _)| *role != Role::Ephemeral)
    }

    /// The most that runs at one time: everything long-lived, or one init container beside the sidecars before it.
    fn peak(&self, amounts: fn(&Requirements) -> Amounts) -> Amounts {
        let (mut lasting, mut peak) = (Amounts::default(), Amounts::default());
        for (role, container) in self.sized_containers() {
            let mut together = amounts(&container.resources);
            together.add(&lasting);
            peak.combine(&together, i64::max);
            if role != Role::Init {
                lasting = together;
            }
        }
        peak
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
        assert_eq!((pod.limit(CPU), pod.limit(MEMORY), pod.qos()), (None, Some(31), Qos::Burstable));
    }

    #[test]
    fn classes_of_service() {
        let qos = |spec| Pod::sample(spec).qos();
        assert_eq!(qos("containers: [{resources: {requests: {ephemeral-storage: 1Gi, cpu: 0}}}]"), Qos::BestEffort);
        assert_eq!(qos("containers: [{resources: {limits: {cpu: 1, memory: 1Gi}}}]"), Qos::Guaranteed);
        assert_eq!(qos("containers: [{resources: {limits: {cpu: 1, memory: 1Gi}}}, {}]"), Qos::Burstable);
        assert_eq!(qos("{resources: {limits: {cpu: 1, memory: 1Gi}}, containers: [{}]}"), Qos::Guaranteed);
    }
}
