//! Resource names, requests and limits, and sums of resources.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Quantity;

pub const CPU: &str = "cpu";
pub const MEMORY: &str = "memory";
pub const EPHEMERAL_STORAGE: &str = "ephemeral-storage";
pub const PODS: &str = "pods";
/// The name of a huge page resource is this prefix and a page size, as in `hugepages-2Mi`.
pub const HUGE_PAGES_PREFIX: &str = "hugepages-";

/// Quantities, keyed by resource name.
pub type ResourceList = BTreeMap<String, Quantity>;

/// The `resources` of a container, a pod or a PersistentVolumeClaim.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct ResourceRequirements {
    pub requests: ResourceList,
    pub limits: ResourceList,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub claims: Vec<ContainerResourceClaim>,
}

/// An entry of a container's `resources.claims`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct ContainerResourceClaim {
    /// The name of an entry of the pod's `spec.resourceClaims`.
    pub name: String,
    /// If this is empty, the container gets the devices of all the claim's requests.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub request: String,
}

impl ResourceRequirements {
    /// Returns the requests. A missing request defaults to the limit.
    pub fn requested(&self) -> ResourceAmounts {
        ResourceAmounts::of(self.effective_requests())
    }

    pub fn limited(&self) -> ResourceAmounts {
        ResourceAmounts::of(&self.limits)
    }

    pub(crate) fn effective_requests(&self) -> BTreeMap<&String, &Quantity> {
        self.limits.iter().chain(&self.requests).collect()
    }

    pub(crate) fn effective_limits(&self) -> BTreeMap<&String, &Quantity> {
        self.limits.iter().collect()
    }
}

/// Converts a quantity to a plain number, rounded up: millicores for CPU, and whole units for other resources.
pub fn amount(name: &str, quantity: &Quantity) -> i64 {
    if name == CPU { quantity.milli() } else { quantity.value() }
}

/// Plain numbers, keyed by resource name: millicores for CPU, and whole units for other resources.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ResourceAmounts(pub BTreeMap<String, i64>);

impl ResourceAmounts {
    pub fn of<'a>(list: impl IntoIterator<Item = (&'a String, &'a Quantity)>) -> Self {
        Self(list.into_iter().map(|(name, quantity)| (name.clone(), amount(name, quantity))).collect())
    }

    /// Returns 0 for a resource that is not listed.
    pub fn get(&self, name: &str) -> i64 {
        self.0.get(name).copied().unwrap_or(0)
    }

    /// Writes CPU in millicores, sizes in binary units, and all else as a count.
    pub fn to_list(&self) -> ResourceList {
        let mut list = ResourceList::new();
        for (name, &amount) in &self.0 {
            let quantity = match name.as_str() {
                CPU => Quantity::from_milli(amount),
                MEMORY | EPHEMERAL_STORAGE => Quantity::from_bytes(amount),
                _ if name.starts_with(HUGE_PAGES_PREFIX) => Quantity::from_bytes(amount),
                _ => Quantity::from_count(amount),
            };
            list.insert(name.clone(), quantity);
        }
        list
    }

    pub fn add(&mut self, other: &Self) {
        for (name, amount) in &other.0 {
            self.0.insert(name.clone(), self.get(name).saturating_add(*amount));
        }
    }

    /// Returns the bytes of huge pages, keyed by page size in bytes.
    pub fn huge_pages(&self) -> BTreeMap<i64, i64> {
        let sized = |(name, bytes): (&String, &i64)| {
            Some((name.strip_prefix(HUGE_PAGES_PREFIX)?.parse::<Quantity>().ok()?.value(), *bytes))
        };
        self.0.iter().filter_map(sized).collect()
    }
}
