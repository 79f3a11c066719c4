//! What a pod requests and is limited to, and its class of service.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Container, Pod, Quantity, Role};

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
        Amounts::of(self.effective_requests())
    }

    pub fn limited(&self) -> Amounts {
        Amounts::of(&self.limits)
    }

    fn effective_requests(&self) -> BTreeMap<&String, &Quantity> {
        self.limits.iter().chain(&self.requests).collect()
    }

    fn effective_limits(&self) -> BTreeMap<&String, &Quantity> {
        self.limits.iter().collect()
    }
}

/// A quantity as a plain number, rounded up: thousandths for CPU, whole units for all others.
pub fn amount(name: &str, quantity: &Quantity) -> i64 {
    if name == CPU { quantity.milli() } else { quantity.value() }
}

/// Resources as plain numbers: thousandths for CPU, whole units for all others.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Amounts(pub BTreeMap<String, i64>);

impl Amounts {
    pub fn of<'a>(list: impl IntoIterator<Item = (&'a String, &'a Quantity)>) -> Self {
        Self(list.into_iter().map(|(name, quantity)| (name.clone(), amount(name, quantity))).collect())
    }

    pub fn get(&self, name: &str) -> i64 {
        self.0.get(name).copied().unwrap_or(0)
    }

    pub fn add(&mut self, other: &Self) {
        for (name, amount) in &other.0 {
            self.0.insert(name.clone(), self.get(name).saturating_add(*amount));
        }
    }

    /// Page size in bytes, to the bytes wanted in such pages.
    pub fn huge_pages(&self) -> BTreeMap<i64, i64> {
        let sized = |(name, bytes): (&String, &i64)| {
            Some((name.strip_prefix(HUGE_PAGES)?.parse::<Quantity>().ok()?.value(), *bytes))
        };
        self.0.iter().filter_map(sized).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum QosClass {
    BestEffort,
    Burstable,
    Guaranteed,
}

impl Pod {
    pub fn container_requests(&self) -> Amounts {
        self.peak(Requirements::effective_requests)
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
        of_pod.or_else(|| self.summed_limit(name).filter(|_| all_limited))
    }

    pub fn limit(&self, name: &str) -> Option<i64> {
        Some(self.own_limit(name)?.saturating_add(Amounts::of(&self.spec.overhead).get(name)))
    }

    /// The sum of those limits that its containers have. The others count as none.
    pub fn summed_limit(&self, name: &str) -> Option<i64> {
        Some(self.peak(Requirements::effective_limits).get(name)).filter(|limit| *limit > 0)
    }

    /// A container's limit, else that of the pod as a whole.
    pub fn limit_of(&self, container: &Container, name: &str) -> Option<i64> {
        [&container.resources, &self.spec.resources]
            .iter()
            .map(|level| level.limited().get(name))
            .find(|limit| *limit > 0)
    }

    pub fn qos(&self) -> QosClass {
        let bounds =
            |requests: Amounts, limits: Amounts| [CPU, MEMORY].map(|name| (requests.get(name), limits.get(name)));
        let pairs: Vec<(i64, i64)> = if self.spec.resources == Requirements::default() {
            self.sized_containers()
                .flat_map(|(_, one)| bounds(one.resources.requested(), one.resources.limited()))
                .collect()
        } else {
            bounds(self.own_requests(), self.spec.resources.limited()).into()
        };
        // The API server compares before it rounds, so `0.1Gi` is less than `107374183`.
        let differs_by_a_fraction = |level: &Requirements| {
            level.requests.get(MEMORY).zip(level.limits.get(MEMORY)).is_some_and(|(request, limit)| request != limit)
        };
        let is_inexact = if self.spec.resources == Requirements::default() {
            self.sized_containers().any(|(_, one)| differs_by_a_fraction(&one.resources))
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

    fn sized_containers(&self) -> impl Iterator<Item = (Role, &Container)> {
        self.containers().filter(|(role, _)| *role != Role::Ephemeral)
    }

    /// The most that runs at one time: everything long-lived, or one init container beside the sidecars before it.
    /// Only the sum is rounded, as the scheduler does it: ten times `0.1Gi` fit into `1Gi`.
    fn peak(&self, list: fn(&Requirements) -> BTreeMap<&String, &Quantity>) -> Amounts {
        let mut lasting: BTreeMap<&String, i128> = BTreeMap::new();
        let mut peak: BTreeMap<&String, i128> = BTreeMap::new();
        for (role, container) in self.sized_containers() {
            for (name, quantity) in list(&container.resources) {
                let together = lasting.get(name).unwrap_or(&0) + quantity.exact_milli();
                let most = peak.entry(name).or_default();
                *most = together.max(*most);
                if role != Role::Init {
                    lasting.insert(name, together);
                }
            }
        }
        let rounded = |(name, milli): (&String, i128)| {
            let amount = if name == CPU { milli } else { (milli + 999) / 1000 };
            (name.clone(), amount.try_into().unwrap_or(i64::MAX))
        };
        Amounts(peak.into_iter().map(rounded).collect())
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
        assert_eq!((pod.limit(CPU), pod.limit(MEMORY), pod.qos()), (None, Some(31), QosClass::Burstable));
    }

    #[test]
    fn fractions_of_a_byte_are_added_before_they_are_rounded_up() {
        let tenths = |count| {
            let containers = vec!["{resources: {limits: {memory: 0.1Gi}}}"; count].join(", ");
            let pod = Pod::sample(&format!("containers: [{containers}]"));
            (pod.requests().get(MEMORY), pod.limit(MEMORY))
        };
        // The API server stores 0.1Gi as 107374182400m.
        assert_eq!([tenths(1), tenths(10)], [(107_374_183, Some(107_374_183)), (1 << 30, Some(1 << 30))]);
    }

    #[test]
    fn classes_of_service() {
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
