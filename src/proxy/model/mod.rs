//! The Service model. From Services, EndpointSlices and facts about the node, it plans what each address and port
//! should do. It does no I/O.
//!
//! A setter only marks the Services that it affects as dirty. [`Model::replan`] plans those again, so that the work is
//! proportional to the change.

mod explain;
mod node_facts;
mod objects;
mod pending_list;
mod planner;
mod port_plan;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;

use keelet_host::network::ip_family::IpFamily;
use keelet_model::Protocol;

pub use self::explain::Explanation;
pub use self::node_facts::{LocalDetector, NodeFacts, ObservedNode};
pub use self::objects::{ApiObject, EndpointSlice, MalformedObject, NamespacedName, Service, TrafficPolicy};
use self::pending_list::PendingList;
pub use self::planner::LocalPods;
use self::planner::Planner;
pub use self::port_plan::{Action, Client, Endpoints, Frontend, FrontendKind, PortPlan};
use crate::client::reflector::Page;

/// The objects that the proxier knows, and the plans that were last made from them.
#[derive(Default)]
pub struct Model {
    /// One for each IP family.
    node_facts: Vec<NodeFacts>,
    pods: LocalPods,
    services: BTreeMap<NamespacedName, Service>,
    slices: BTreeMap<NamespacedName, EndpointSlice>,
    listed_services: PendingList<Service>,
    listed_slices: PendingList<EndpointSlice>,
    /// Pairs of a Service and one of its slices.
    slices_by_service: BTreeSet<(NamespacedName, NamespacedName)>,
    /// The Services with an endpoint among this node's pods, which have to be planned again when those pods change.
    with_local_pods: BTreeSet<NamespacedName>,
    requests: BTreeSet<AddressRequest>,
    /// The Services whose plans may be out of date.
    dirty: BTreeSet<NamespacedName>,
    plans: BTreeMap<NamespacedName, Arc<[PortPlan]>>,
}

/// A Service's request for an address. The API lets several Services ask for the same one, so the order of the fields
/// decides which comes first.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct AddressRequest {
    destination: (SocketAddr, Protocol),
    kind: FrontendKind,
    created: i64,
    service: NamespacedName,
}

/// The ports of all Services whose plan has changed, before and after.
#[derive(Debug, Default)]
pub struct Changes {
    pub old: Vec<PortPlan>,
    pub new: Vec<PortPlan>,
}

impl Model {
    pub fn node_facts(&self) -> &[NodeFacts] {
        &self.node_facts
    }

    /// The planned ports of one family, ordered by Service.
    pub fn ports(&self, family: IpFamily) -> Vec<&PortPlan> {
        self.plans.values().flat_map(|ports| ports.iter()).filter(|port| port.family == family).collect()
    }

    /// The plans of each Service, which later changes leave as they are.
    pub fn snapshot(&self) -> Vec<Arc<[PortPlan]>> {
        self.plans.values().cloned().collect()
    }

    pub fn set_node_facts(&mut self, node_facts: Vec<NodeFacts>) {
        self.node_facts = node_facts;
        self.requests = self.services.keys().flat_map(|name| self.requests_of(name)).collect();
        self.dirty.extend(self.services.keys().cloned());
    }

    pub fn set_pods(&mut self, pods: LocalPods) {
        self.pods = pods;
        self.dirty.extend(self.with_local_pods.iter().cloned());
    }

    /// Takes a page of a list of Services. The last one replaces them all.
    pub fn list_services(&mut self, page: Page<(NamespacedName, Service)>) {
        for (name, service) in self.listed_services.add(page, &self.services) {
            self.set_service(name, service);
        }
    }

    /// Takes a page of a list of EndpointSlices. The last one replaces them all.
    pub fn list_slices(&mut self, page: Page<(NamespacedName, EndpointSlice)>) {
        for (name, slice) in self.listed_slices.add(page, &self.slices) {
            self.set_slice(name, slice);
        }
    }

    /// Adds or changes one Service, or removes it with `None`.
    pub fn set_service(&mut self, name: NamespacedName, service: Option<Service>) {
        if self.services.get(&name) == service.as_ref() {
            return;
        }
        for request in self.requests_of(&name) {
            self.requests.remove(&request);
            self.dirty.extend(self.requesters(request.destination));
        }
        match service {
            Some(service) => self.services.insert(name.clone(), service),
            None => self.services.remove(&name),
        };
        self.requests.extend(self.requests_of(&name));
        self.dirty.insert(name);
    }

    /// Adds or changes one EndpointSlice, or removes it with `None`.
    pub fn set_slice(&mut self, name: NamespacedName, slice: Option<EndpointSlice>) {
        if self.slices.get(&name) == slice.as_ref() {
            return;
        }
        if let Some(old) = self.slices.remove(&name) {
            self.slices_by_service.remove(&(old.service.clone(), name.clone()));
            self.dirty.insert(old.service);
        }
        if let Some(new) = slice {
            self.slices_by_service.insert((new.service.clone(), name.clone()));
            self.dirty.insert(new.service.clone());
            self.slices.insert(name, new);
        }
    }

    pub fn is_up_to_date(&self) -> bool {
        self.dirty.is_empty()
    }

    /// Plans the dirty Services again, and returns the plans that have changed.
    pub fn replan(&mut self) -> Changes {
        // Any change of a Service or of its endpoints can hand an address that it shares to another Service.
        let destinations = self.dirty.iter().flat_map(|name| self.requests_of(name)).map(|request| request.destination);
        let competitors: Vec<NamespacedName> =
            destinations.flat_map(|destination| self.requesters(destination)).collect();
        self.dirty.extend(competitors);

        let mut changes = Changes::default();
        for name in std::mem::take(&mut self.dirty) {
            let new = self.plan(&name);
            if self.slices_of(&name).any(|slice| self.has_local_pods(slice)) {
                self.with_local_pods.insert(name.clone());
            } else {
                self.with_local_pods.remove(&name);
            }
            let old = match new.is_empty() {
                true => self.plans.remove(&name),
                false => self.plans.insert(name, new.clone().into()),
            };
            if *old.as_deref().unwrap_or_default() != *new {
                changes.old.extend_from_slice(old.as_deref().unwrap_or_default());
                changes.new.extend(new);
            }
        }
        changes
    }

    fn plan(&self, name: &NamespacedName) -> Vec<PortPlan> {
        let Some((name, service)) = self.services.get_key_value(name) else { return Vec::new() };
        let slices: Vec<_> = self.slices_of(name).collect();
        let owns = |Frontend { address, kind }, protocol| {
            self.owner((address, protocol)).is_some_and(|request| (request.kind, &request.service) == (kind, name))
        };
        let plan = |facts| Planner { name, service, slices: &slices, pods: &self.pods, facts }.plan(owns);
        self.node_facts.iter().flat_map(plan).collect()
    }

    fn slices_of(&self, service: &NamespacedName) -> impl Iterator<Item = &EndpointSlice> {
        let pairs = self.slices_by_service.range((service.clone(), NamespacedName::default())..);
        pairs.take_while(move |(owner, _)| owner == service).filter_map(|(_, slice)| self.slices.get(slice))
    }

    fn has_local_pods(&self, slice: &EndpointSlice) -> bool {
        let here = self.node_facts.first().map(|facts| facts.node_name.as_str());
        slice.endpoints.iter().any(|endpoint| endpoint.pod.is_some() && endpoint.node.as_deref() == here)
    }

    fn requests_of(&self, name: &NamespacedName) -> Vec<AddressRequest> {
        let Some((name, service)) = self.services.get_key_value(name) else { return Vec::new() };
        let mut requests = Vec::new();
        for facts in &self.node_facts {
            for port in &service.ports {
                let request = |Frontend { address, kind }| AddressRequest {
                    destination: (address, port.protocol),
                    kind,
                    created: service.created,
                    service: name.clone(),
                };
                requests.extend(planner::frontends(service, port, facts).into_iter().map(request));
            }
        }
        requests
    }

    fn requests_for(&self, destination: (SocketAddr, Protocol)) -> impl Iterator<Item = &AddressRequest> {
        let earliest = AddressRequest {
            destination,
            kind: FrontendKind::ClusterIp,
            created: i64::MIN,
            service: NamespacedName::default(),
        };
        self.requests.range(earliest..).take_while(move |request| request.destination == destination)
    }

    fn requesters(&self, destination: (SocketAddr, Protocol)) -> Vec<NamespacedName> {
        self.requests_for(destination).map(|request| request.service.clone()).collect()
    }

    /// The request that gets an address. A Service without endpoints yields to one that has some. It never yields its
    /// cluster IP, or any Service could take that over.
    fn owner(&self, destination: (SocketAddr, Protocol)) -> Option<&AddressRequest> {
        let first = self.requests_for(destination).next()?;
        if first.kind == FrontendKind::ClusterIp || self.requests_for(destination).nth(1).is_none() {
            return Some(first);
        }
        self.requests_for(destination).find(|request| self.has_endpoints(request)).or(Some(first))
    }

    fn has_endpoints(&self, request: &AddressRequest) -> bool {
        let AddressRequest { destination: (address, protocol), kind, service: name, .. } = request;
        let facts = self.node_facts.iter().find(|facts| facts.family.has(address.ip()));
        let Some((facts, service)) = facts.zip(self.services.get(name)) else { return false };
        let slices: Vec<_> = self.slices_of(name).collect();
        let planner = Planner { name, service, slices: &slices, pods: &self.pods, facts };
        planner.serves(Frontend { address: *address, kind: *kind }, *protocol)
    }
}

#[cfg(test)]
pub mod samples;
#[cfg(test)]
mod tests;
