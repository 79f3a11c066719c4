//! The pure model: Services, EndpointSlices and the Node in, and out what each address and port should do.
//!
//! Inputs only note which Services they touch. [`Model::settle`] plans those again, so its work follows the change.

mod explain;
mod objects;
mod plan;
mod port;
mod site;
mod wire;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use keelet_host::network::ip_family::IpFamily;
use keelet_model::Protocol;

pub use self::explain::Explanation;
pub use self::objects::{Name, Object, Scope, Service, Slice};
pub use self::port::{Client, Endpoints, Fate, Frontend, Kind, Port, short_hash};
pub use self::site::{PodTraffic, Site, Surroundings};

/// By UID.
pub type LocalPods = BTreeMap<String, crate::pod::PodEndpoint>;

#[derive(Default)]
pub struct Model {
    sites: Vec<Site>,
    pods: LocalPods,
    services: BTreeMap<Name, Service>,
    slices: BTreeMap<Name, Slice>,
    /// Pairs of a Service and one of its slices.
    slices_by_service: BTreeSet<(Name, Name)>,
    with_local_pods: BTreeSet<Name>,
    claims: BTreeSet<Claim>,
    touched: BTreeSet<Name>,
    plans: BTreeMap<Name, Box<[Port]>>,
}

/// A Service's wish for an address. Nothing stops two from wishing for the same, and they have their turns in this order.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Claim {
    place: (SocketAddr, Protocol),
    kind: Kind,
    created: i64,
    service: Name,
}

/// The ports of all Services whose plan has changed, before and after.
#[derive(Debug, Default)]
pub struct Changes {
    pub old: Vec<Port>,
    pub new: Vec<Port>,
}

impl Model {
    pub fn sites(&self) -> &[Site] {
        &self.sites
    }

    pub fn ports(&self, family: IpFamily) -> Vec<&Port> {
        self.plans.values().flatten().filter(|port| port.family == family).collect()
    }

    pub fn set_sites(&mut self, sites: Vec<Site>) {
        self.sites = sites;
        self.claims = self.services.keys().flat_map(|name| self.claims_of(name)).collect();
        self.touched.extend(self.services.keys().cloned());
    }

    pub fn set_pods(&mut self, pods: LocalPods) {
        self.pods = pods;
        self.touched.extend(self.with_local_pods.iter().cloned());
    }

    pub fn set_services(&mut self, all: Vec<(Name, Service)>) {
        missing_from(&all, &self.services).into_iter().for_each(|name| self.set_service(name, None));
        all.into_iter().for_each(|(name, service)| self.set_service(name, Some(service)));
    }

    pub fn set_slices(&mut self, all: Vec<(Name, Slice)>) {
        missing_from(&all, &self.slices).into_iter().for_each(|name| self.set_slice(name, None));
        all.into_iter().for_each(|(name, slice)| self.set_slice(name, Some(slice)));
    }

    pub fn set_service(&mut self, name: Name, service: Option<Service>) {
        if self.services.get(&name) == service.as_ref() {
            return;
        }
        for claim in self.claims_of(&name) {
            self.claims.remove(&claim);
            self.touched.extend(self.claimants(claim.place));
        }
        match service {
            Some(service) => self.services.insert(name.clone(), service),
            None => self.services.remove(&name),
        };
        self.claims.extend(self.claims_of(&name));
        self.touched.insert(name);
    }

    pub fn set_slice(&mut self, name: Name, slice: Option<Slice>) {
        if self.slices.get(&name) == slice.as_ref() {
            return;
        }
        if let Some(old) = self.slices.remove(&name) {
            self.slices_by_service.remove(&(old.service.clone(), name.clone()));
            self.touched.insert(old.service);
        }
        if let Some(new) = slice {
            self.slices_by_service.insert((new.service.clone(), name.clone()));
            self.touched.insert(new.service.clone());
            self.slices.insert(name, new);
        }
    }

    pub fn is_settled(&self) -> bool {
        self.touched.is_empty()
    }

    pub fn settle(&mut self) -> Changes {
        // A shared address can pass to another Service with any change of this one or of its endpoints.
        let places = self.touched.iter().flat_map(|name| self.claims_of(name)).map(|claim| claim.place);
        let rivals: Vec<Name> = places.flat_map(|place| self.claimants(place)).collect();
        self.touched.extend(rivals);

        let mut changes = Changes::default();
        for name in std::mem::take(&mut self.touched) {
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
                changes.old.extend(old.into_iter().flatten());
                changes.new.extend(new);
            }
        }
        changes
    }

    fn plan(&self, name: &Name) -> Vec<Port> {
        let Some((name, service)) = self.services.get_key_value(name) else { return Vec::new() };
        let slices: Vec<_> = self.slices_of(name).collect();
        let owns = |Frontend { address, kind }, protocol| {
            self.owner((address, protocol)).is_some_and(|claim| (claim.kind, &claim.service) == (kind, name))
        };
        let plan = |site| plan::Inputs { name, service, slices: &slices, pods: &self.pods, site }.plan(owns);
        self.sites.iter().flat_map(plan).collect()
    }

    fn slices_of(&self, service: &Name) -> impl Iterator<Item = &Slice> {
        let pairs = self.slices_by_service.range((service.clone(), Name::default())..);
        pairs.take_while(move |(owner, _)| owner == service).filter_map(|(_, slice)| self.slices.get(slice))
    }

    fn has_local_pods(&self, slice: &Slice) -> bool {
        let here = self.sites.first().map(|site| site.node_name.as_str());
        slice.endpoints.iter().any(|endpoint| endpoint.pod.is_some() && endpoint.node.as_deref() == here)
    }

    fn claims_of(&self, name: &Name) -> Vec<Claim> {
        let Some((name, service)) = self.services.get_key_value(name) else { return Vec::new() };
        let mut claims = Vec::new();
        for (site, port) in self.sites.iter().flat_map(|site| service.ports.iter().map(move |port| (site, port))) {
            claims.extend(plan::frontends(service, port, site).into_iter().map(|Frontend { address, kind }| Claim {
                place: (address, port.protocol),
                kind,
                created: service.created,
                service: name.clone(),
            }));
        }
        claims
    }

    fn claims_on(&self, place: (SocketAddr, Protocol)) -> impl Iterator<Item = &Claim> {
        let earliest = Claim { place, kind: Kind::ClusterIp, created: i64::MIN, service: Name::default() };
        self.claims.range(earliest..).take_while(move |claim| claim.place == place)
    }

    fn claimants(&self, place: (SocketAddr, Protocol)) -> Vec<Name> {
        self.claims_on(place).map(|claim| claim.service.clone()).collect()
    }

    /// A Service without endpoints yields to one that has some. It never yields its cluster IP, or anyone could take it.
    fn owner(&self, place: (SocketAddr, Protocol)) -> Option<&Claim> {
        let first = self.claims_on(place).next()?;
        if first.kind == Kind::ClusterIp || self.claims_on(place).nth(1).is_none() {
            return Some(first);
        }
        self.claims_on(place).find(|claim| self.has_endpoints(claim)).or(Some(first))
    }

    fn has_endpoints(&self, Claim { place: (address, protocol), kind, service: name, .. }: &Claim) -> bool {
        let site = self.sites.iter().find(|site| site.family.has(address.ip()));
        let Some((site, service)) = site.zip(self.services.get(name)) else { return false };
        let slices: Vec<_> = self.slices_of(name).collect();
        let inputs = plan::Inputs { name, service, slices: &slices, pods: &self.pods, site };
        inputs.serves(Frontend { address: *address, kind: *kind }, *protocol)
    }
}

fn missing_from<T>(listed: &[(Name, T)], known: &BTreeMap<Name, T>) -> Vec<Name> {
    let listed: BTreeSet<&Name> = listed.iter().map(|(name, _)| name).collect();
    known.keys().filter(|name| !listed.contains(name)).cloned().collect()
}

#[cfg(test)]
pub mod samples;
#[cfg(test)]
mod tests;
