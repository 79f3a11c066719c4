//! From one Service and its slices to its [`Port`]s.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use keelet_model::Protocol;

use super::objects::{Endpoint, Hint, Hints, ServicePort};
use super::{Endpoints, Frontend, Kind, LocalPods, Name, Port, Scope, Service, Site, Slice};

/// What a Service's ports are made from.
pub struct Inputs<'a> {
    pub name: &'a Name,
    pub service: &'a Service,
    pub slices: &'a [&'a Slice],
    pub pods: &'a LocalPods,
    pub site: &'a Site,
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

impl Inputs<'_> {
    /// `owns` tells whether an address is this Service's, among all that want it.
    pub fn plan(&self, owns: impl Fn(Frontend, Protocol) -> bool) -> Vec<Port> {
        let Self { name, service, site, .. } = *self;
        let plan = |port: &ServicePort| {
            let mut frontends = frontends(service, port, site);
            frontends.retain(|frontend| owns(*frontend, port.protocol));
            (!frontends.is_empty()).then(|| Port {
                service: name.clone(),
                name: port.name.clone(),
                protocol: port.protocol,
                family: site.family,
                internal: service.internal,
                external: service.external,
                sources: self.sources(&frontends),
                frontends: frontends.into(),
                affinity_seconds: service.affinity_seconds,
                health_port: service.health_port,
                endpoints: self.endpoints(port),
            })
        };
        service.ports.iter().filter_map(plan).collect()
    }

    fn sources(&self, frontends: &[Frontend]) -> Option<Box<[IpNet]>> {
        let balanced = frontends.iter().filter(|frontend| frontend.kind == Kind::LoadBalancer);
        let balanced: Vec<IpAddr> = balanced.map(|frontend| frontend.address.ip()).collect();
        let mut ranges = self.service.allowed_sources(self.site.family).filter(|_| !balanced.is_empty())?;
        // A node that has the balancer's address also uses it as its source.
        if self.site.node_ip.is_some_and(|ip| ranges.iter().any(|range| range.contains(&ip))) {
            ranges.extend(balanced.into_iter().map(IpNet::from));
        }
        Some(ranges.into())
    }

    /// Whether a client of this address would reach some endpoint.
    pub fn serves(&self, frontend: Frontend, protocol: Protocol) -> bool {
        let is_behind = |port: &&ServicePort| {
            port.protocol == protocol && frontends(self.service, port, self.site).contains(&frontend)
        };
        self.service.ports.iter().filter(is_behind).any(|port| !self.endpoints(port).cluster.is_empty())
    }

    fn endpoints(&self, port: &ServicePort) -> Endpoints {
        let all = self.candidates(port);
        let those = |fits: &dyn Fn(&Candidate) -> bool| -> Box<[SocketAddr]> {
            all.iter().filter(|(_, one)| fits(one)).map(|(address, _)| *address).collect()
        };
        let or_last_resort = |ready: Box<[SocketAddr]>, must_be_local: bool| match ready.is_empty() {
            true => those(&|one| one.serving && one.endpoint.terminating && (one.is_local || !must_be_local)),
            false => ready,
        };

        let hinted = |hints: fn(&Hints) -> &[Hint], place: &str| {
            let any_hint = |one: &Candidate, fits: &dyn Fn(&Hint) -> bool| {
                one.endpoint.hints.as_deref().is_some_and(|all| hints(all).iter().any(fits))
            };
            let all_have_some = all.values().all(|one| !one.ready || any_hint(one, &|_| true));
            let near = those(&|one| one.ready && any_hint(one, &|hint| *hint.name == *place));
            (all_have_some && !near.is_empty()).then_some(near)
        };
        let preferred = hinted(|hints| &hints.for_nodes, &self.site.node_name)
            .or_else(|| hinted(|hints| &hints.for_zones, self.site.zone.as_ref()?));

        let wants_local = [self.service.internal, self.service.external].contains(&Scope::Local);
        let local = those(&|one| one.ready && one.is_local && wants_local);
        Endpoints {
            cluster: or_last_resort(preferred.unwrap_or_else(|| those(&|one| one.ready)), false),
            local_are_ready: !local.is_empty(),
            local: if wants_local { or_last_resort(local, true) } else { local },
            nearby: those(&|one| one.is_local || one.endpoint.node.is_none()),
            serving: those(&|one| port.protocol == Protocol::Udp && (one.serving || one.ready)),
        }
    }

    /// An address can be in two slices while it moves between them, or between pods.
    pub fn candidates(&self, wanted: &ServicePort) -> BTreeMap<SocketAddr, Candidate<'_>> {
        let mut all = BTreeMap::<_, Candidate>::new();
        for slice in self.slices.iter().filter(|slice| slice.family == self.site.family) {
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

    /// The slice only repeats what this node said of its own pods, and stops doing so when the node is cut off.
    fn candidate<'a>(&self, endpoint: &'a Endpoint) -> Candidate<'a> {
        let is_local = endpoint.node.as_deref() == Some(&self.site.node_name);
        let Some(pod) = endpoint.pod.as_deref().filter(|_| is_local).and_then(|uid| self.pods.get(uid)) else {
            return Candidate { endpoint, ip: endpoint.ip, is_local, ready: endpoint.ready, serving: endpoint.serving };
        };
        let ip = pod.ips.iter().copied().find(|ip| self.site.family.has(*ip)).unwrap_or(endpoint.ip);
        let ready = self.service.publishes_unready || (pod.is_ready && !endpoint.terminating);
        Candidate { endpoint, ip, is_local, ready, serving: pod.is_ready }
    }
}

/// Every address that a port wants. A Service lives only in the families of its cluster IPs.
pub fn frontends(service: &Service, port: &ServicePort, site: &Site) -> Vec<Frontend> {
    let is_ours = |ip: &&IpAddr| site.family.has(**ip);
    let Some(cluster_ip) = service.cluster_ips.iter().find(is_ours) else { return Vec::new() };
    let node_ips = match &site.node_port_ips {
        _ if port.node_port == 0 => &[][..],
        Some(each) if site.spells_out_node_ports => each,
        _ => &[site.family.unspecified()],
    };
    let groups = [
        (Kind::ClusterIp, &[*cluster_ip][..], port.port),
        (Kind::LoadBalancer, &service.balancer_ips, port.port),
        (Kind::ExternalIp, &service.external_ips, port.port),
        (Kind::NodePort, node_ips, port.node_port),
    ];
    let mut all = Vec::new();
    for (kind, ips, number) in groups {
        all.extend(ips.iter().filter(is_ours).map(|ip| Frontend { address: SocketAddr::new(*ip, number), kind }));
    }
    all.sort();
    all.dedup();
    all
}
