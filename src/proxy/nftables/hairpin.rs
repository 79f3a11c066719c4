//! The set of endpoints that may be sent their own connection. Such a connection has to be masqueraded, or its replies
//! would never leave the pod.

use std::collections::BTreeSet;
use std::net::IpAddr;

use keelet_host::netlink::nftables::set_key;

use super::desired_table::DesiredTable;
use super::difference::ActualTable;
use super::names::HAIRPIN_CONNECTIONS;
use crate::proxy::model::{PortPlan, TrafficPolicy};
use crate::proxy::ref_counts::RefCounts;

/// Counts the ports that need each element, because Services share their endpoints.
pub struct HairpinSet(RefCounts<IpAddr>);

impl HairpinSet {
    pub fn of(ports: &[&PortPlan]) -> Self {
        let mut counts = RefCounts::new();
        counts.reset(addresses(ports), &BTreeSet::new());
        Self(counts)
    }

    /// Replaces the ports `old` by `new`. Adds the elements that lose their last port to `actual`, and those that get
    /// their first to `desired`.
    pub fn exchange(
        &mut self,
        old: &[&PortPlan],
        new: &[&PortPlan],
        actual: &mut ActualTable,
        desired: &mut DesiredTable,
    ) {
        let delta = self.0.exchange(addresses(old), addresses(new));
        let removed = delta.removed.into_iter().map(|ip| (key(ip), None));
        actual.elements.entry(HAIRPIN_CONNECTIONS).or_default().extend(removed);
        delta.added.into_iter().for_each(|ip| desired.element(HAIRPIN_CONNECTIONS, key(ip), None));
    }
}

/// The elements that these ports need. One may come more than once.
pub fn keys(ports: &[&PortPlan]) -> impl Iterator<Item = Vec<u8>> {
    addresses(ports).into_iter().map(key)
}

fn addresses(ports: &[&PortPlan]) -> Vec<IpAddr> {
    let mut all = Vec::new();
    for port in ports {
        let mut endpoints = BTreeSet::from_iter(&port.endpoints.hairpin_candidates);
        // A pod on another node reaches such a port here without being masqueraded, and may be sent to itself.
        if port.is_external() && port.external_policy == TrafficPolicy::Local {
            endpoints.extend(&port.endpoints.cluster);
        }
        all.extend(endpoints.into_iter().map(|endpoint| endpoint.ip()));
    }
    all
}

/// The same address as the source and as the destination.
fn key(ip: IpAddr) -> Vec<u8> {
    set_key(Some(ip), None).repeat(2)
}
