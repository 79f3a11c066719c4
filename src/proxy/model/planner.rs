//! Plans the ports of one Service in one IP family: selects their frontends and their endpoints.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use keelet_model::Protocol;

use super::objects::{Endpoint, Hint, Hints, ServicePort};
use super::{
    EndpointSlice, Endpoints, Frontend, FrontendKind, NamespacedName, NodeFacts, PortPlan, Service, TrafficPolicy,
};
use crate::pod::PodEndpoint;

/// The readiness and addresses of this node's pods, keyed by UID.
pub type LocalPods = BTreeMap<String, PodEndpoint>;

/// All that the plan of one Service in one family depends on.
pub struct Planner<'a> {
    pub name: &'a NamespacedName,
    pub service: &'a Service,
    pub slices: &'a [&'a EndpointSlice],
    pub pods: &'a LocalPods,
    pub facts: &'a NodeFacts,
}

/// An endpoint of one port, as this node sees it.
#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub endpoint: &'a Endpoint,
    ip: IpAddr,
    pub is_local: bool,
    pub ready: bool,
    pub serving: bool,
}

impl Planner<'_> {
    /// `owns` tells whether this Service wins an address among all the Services that request it.
    pub fn plan(&self, owns: impl Fn(Frontend, Protocol) -> bool) -> Vec<PortPlan> {
        let Self { name, service, facts, .. } = *self;
        let plan = |port: &ServicePort| {
            let mut frontends = frontends(service, port, facts);
            frontends.retain(|frontend| owns(*frontend, port.protocol));
            (!frontends.is_empty()).then(|| PortPlan {
                service: name.clone(),
                name: port.name.clone(),
                protocol: port.protocol,
                family: facts.family,
                internal_policy: service.internal_policy,
                external_policy: service.external_policy,
                source_ranges: self.source_ranges(&frontends),
                frontends: frontends.into(),
                affinity_seconds: service.affinity_seconds,
                health_check_node_port: service.health_check_node_port,
                endpoints: self.endpoints(port),
            })
        };
        service.ports.iter().filter_map(plan).collect()
    }

    fn source_ranges(&self, frontends: &[Frontend]) -> Option<Box<[IpNet]>> {
        let of_load_balancer = frontends.iter().filter(|frontend| frontend.kind == FrontendKind::LoadBalancer);
        let load_balancer_ips: Vec<IpAddr> = of_load_balancer.map(|frontend| frontend.address.ip()).collect();
        let mut ranges = self.service.allowed_sources(self.facts.family).filter(|_| !load_balancer_ips.is_empty())?;
        // If the node is admitted, so is the load balancer IP: a node that has this address bound also uses it as its
        // source.
        if self.facts.node_ip.is_some_and(|ip| ranges.iter().any(|range| range.contains(&ip))) {
            ranges.extend(load_balancer_ips.into_iter().map(IpNet::from));
        }
        Some(ranges.into())
    }

    /// Whether a client of this address would reach some endpoint.
    pub fn serves(&self, frontend: Frontend, protocol: Protocol) -> bool {
        let has_frontend = |port: &&ServicePort| {
            port.protocol == protocol && frontends(self.service, port, self.facts).contains(&frontend)
        };
        self.service.ports.iter().filter(has_frontend).any(|port| !self.endpoints(port).cluster.is_empty())
    }

    fn endpoints(&self, port: &ServicePort) -> Endpoints {
        let all = self.candidates(port);
        let select = |is_match: &dyn Fn(&Candidate) -> bool| -> Box<[SocketAddr]> {
            all.iter().filter(|(_, one)| is_match(one)).map(|(address, _)| *address).collect()
        };
        let or_terminating = |ready: Box<[SocketAddr]>, must_be_local: bool| match ready.is_empty() {
            true => select(&|one| one.serving && one.endpoint.terminating && (one.is_local || !must_be_local)),
            false => ready,
        };

        let hinted = |hints: fn(&Hints) -> &[Hint], location: &str| {
            let any_hint = |one: &Candidate, is_match: &dyn Fn(&Hint) -> bool| {
                one.endpoint.hints.as_deref().is_some_and(|all| hints(all).iter().any(is_match))
            };
            let all_have_some = all.values().all(|one| !one.ready || any_hint(one, &|_| true));
            let matching = select(&|one| one.ready && any_hint(one, &|hint| *hint.name == *location));
            (all_have_some && !matching.is_empty()).then_some(matching)
        };
        let preferred = hinted(|hints| &hints.for_nodes, &self.facts.node_name)
            .or_else(|| hinted(|hints| &hints.for_zones, self.facts.zone.as_ref()?));

        let wants_local = [self.service.internal_policy, self.service.external_policy].contains(&TrafficPolicy::Local);
        let local = select(&|one| one.ready && one.is_local && wants_local);
        Endpoints {
            cluster: or_terminating(preferred.unwrap_or_else(|| select(&|one| one.ready)), false),
            local_are_ready: !local.is_empty(),
            local: if wants_local { or_terminating(local, true) } else { local },
            hairpin_candidates: select(&|one| one.is_local || one.endpoint.node.is_none()),
            serving: select(&|one| port.protocol == Protocol::Udp && (one.serving || one.ready)),
        }
    }

    /// The endpoints of a port, keyed by address. An address can appear twice while it moves between slices or pods.
    /// Then an entry that is not terminating is preferred, then a ready one, then a local one.
    pub fn candidates(&self, wanted: &ServicePort) -> BTreeMap<SocketAddr, Candidate<'_>> {
        let mut all = BTreeMap::<_, Candidate>::new();
        for slice in self.slices.iter().filter(|slice| slice.family == self.facts.family) {
            for port in slice.ports.iter().filter(|port| (&port.name, port.protocol) == (&wanted.name, wanted.protocol))
            {
                for endpoint in &slice.endpoints {
                    let rank = |one: &Candidate| (!one.endpoint.terminating, one.ready, one.is_local);
                    let new = self.candidate(endpoint);
                    let kept = all.entry(SocketAddr::new(new.ip, port.port)).or_insert(new);
                    if rank(&new) > rank(kept) {
                        *kept = new;
                    }
                }
            }
        }
        all
    }

    /// For a pod on this node, the node's own view replaces the slice's. The slice only mirrors what the node has
    /// reported, and falls behind when the node is cut off.
    fn candidate<'a>(&self, endpoint: &'a Endpoint) -> Candidate<'a> {
        let is_local = endpoint.node.as_deref() == Some(&self.facts.node_name);
        let Some(pod) = endpoint.pod.as_deref().filter(|_| is_local).and_then(|uid| self.pods.get(uid)) else {
            return Candidate { endpoint, ip: endpoint.ip, is_local, ready: endpoint.ready, serving: endpoint.serving };
        };
        let ip = pod.ips.iter().copied().find(|ip| self.facts.family.has(*ip)).unwrap_or(endpoint.ip);
        let ready = self.service.publish_not_ready_addresses || (pod.is_ready && !endpoint.terminating);
        Candidate { endpoint, ip, is_local, ready, serving: pod.is_ready }
    }
}

/// Every address that a port requests. A Service exists only in the families of its cluster IPs.
pub fn frontends(service: &Service, port: &ServicePort, facts: &NodeFacts) -> Vec<Frontend> {
    let is_ours = |ip: &&IpAddr| facts.family.has(**ip);
    let Some(cluster_ip) = service.cluster_ips.iter().find(is_ours) else { return Vec::new() };
    let node_ips = match &facts.node_port_ips {
        _ if port.node_port == 0 => &[][..],
        Some(each) if facts.expands_node_ports => each,
        _ => &[facts.family.unspecified()],
    };
    let groups = [
        (FrontendKind::ClusterIp, &[*cluster_ip][..], port.port),
        (FrontendKind::LoadBalancer, &service.load_balancer_ips, port.port),
        (FrontendKind::ExternalIp, &service.external_ips, port.port),
        (FrontendKind::NodePort, node_ips, port.node_port),
    ];
    let mut all = Vec::new();
    for (kind, ips, number) in groups {
        all.extend(ips.iter().filter(is_ours).map(|ip| Frontend { address: SocketAddr::new(*ip, number), kind }));
    }
    all.sort();
    all.dedup();
    all
}
