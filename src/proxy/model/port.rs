//! What one port of a Service should do in one family. The back ends only translate this.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use ipnet::IpNet;
use keelet_host::network::ip_family::IpFamily;
use keelet_model::Protocol;

use super::{Name, Scope, Site};

#[derive(Clone, Debug, PartialEq)]
pub struct Port {
    pub service: Name,
    pub name: Box<str>,
    pub protocol: Protocol,
    pub family: IpFamily,
    pub frontends: Box<[Frontend]>,
    pub internal: Scope,
    pub external: Scope,
    /// The only sources that load balancer addresses answer, which may be none at all.
    pub sources: Option<Box<[IpNet]>>,
    pub affinity_seconds: Option<u32>,
    pub health_port: Option<u16>,
    pub endpoints: Endpoints,
}

/// Each list is sorted.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Endpoints {
    pub cluster: Box<[SocketAddr]>,
    pub local: Box<[SocketAddr]>,
    /// Whether `local` holds ready ones, and not terminating ones as a last resort.
    pub local_are_ready: bool,
    /// Those that are not known to be on another node, and so may reach themselves through this one.
    pub nearby: Box<[SocketAddr]>,
    /// Those that may keep their UDP flows.
    pub serving: Box<[SocketAddr]>,
}

/// An address that clients aim at. A node port on all of the node's addresses has the unspecified one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Frontend {
    pub address: SocketAddr,
    pub kind: Kind,
}

/// Where two want the same address, the earlier kind has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    ClusterIp,
    LoadBalancer,
    ExternalIp,
    NodePort,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Forward(Scope),
    /// There are endpoints, but the policy allows none of them.
    Drop,
    Reject,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Client {
    Any,
    Pod,
    NotPod,
    Node,
}

/// How some clients of the external frontends are served. The first route that fits applies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Route {
    pub client: Client,
    pub masquerade: bool,
    pub to: Scope,
}

impl Port {
    /// For an external frontend, this is the fate of clients from outside the cluster.
    pub fn fate(&self, kind: Kind) -> Fate {
        let scope = if kind == Kind::ClusterIp { self.internal } else { self.external };
        match self.endpoints_in(scope) {
            _ if self.endpoints.cluster.is_empty() => Fate::Reject,
            [] => Fate::Drop,
            _ => Fate::Forward(scope),
        }
    }

    pub fn endpoints_in(&self, scope: Scope) -> &[SocketAddr] {
        match scope {
            Scope::Cluster => &self.endpoints.cluster,
            Scope::Local => &self.endpoints.local,
        }
    }

    pub fn cluster_ip(&self) -> Option<SocketAddr> {
        self.frontends.iter().find(|frontend| frontend.kind == Kind::ClusterIp).map(|frontend| frontend.address)
    }

    pub fn is_external(&self) -> bool {
        self.frontends.iter().any(|frontend| frontend.kind != Kind::ClusterIp)
    }

    pub fn has_firewall(&self, kind: Kind) -> bool {
        kind == Kind::LoadBalancer && self.sources.is_some()
    }

    pub fn allowed_sources(&self) -> &[IpNet] {
        self.sources.as_deref().unwrap_or_default()
    }

    /// A Local policy is for the world outside. Pods and the node are spared the trip to the load balancer.
    pub fn external_routes(&self, site: &Site) -> Vec<Route> {
        let route = |client, masquerade, to| Route { client, masquerade, to };
        let mut routes = match self.external {
            _ if !self.is_external() => Vec::new(),
            Scope::Cluster => vec![route(Client::Any, true, Scope::Cluster)],
            Scope::Local => vec![
                route(Client::Pod, false, Scope::Cluster),
                route(Client::Node, true, Scope::Cluster),
                route(Client::Any, false, Scope::Local),
            ],
        };
        routes.retain(|route| route.client != Client::Pod || site.pods.is_some());
        routes.retain(|route| !self.endpoints_in(route.to).is_empty());
        routes
    }

    /// The scopes that some client is forwarded to.
    pub fn scopes_in_use(&self, site: &Site) -> impl Iterator<Item = Scope> {
        let routes = self.external_routes(site);
        let internal = self.cluster_ip().map(|_| self.fate(Kind::ClusterIp));
        let is_used = move |scope: &Scope| {
            internal == Some(Fate::Forward(*scope)) || routes.iter().any(|route| route.to == *scope)
        };
        [Scope::Cluster, Scope::Local].into_iter().filter(is_used)
    }

    pub fn endpoints_in_use(&self, site: &Site) -> BTreeSet<SocketAddr> {
        self.scopes_in_use(site).flat_map(|scope| self.endpoints_in(scope)).copied().collect()
    }

    /// Which clients of the cluster IP are masqueraded on their way to `scope`, with that address.
    pub fn masqueraded_on_the_way_to(&self, scope: Scope, site: &Site) -> Option<(Client, SocketAddr)> {
        site.masqueraded_clients().zip(self.cluster_ip()).filter(|_| scope == self.internal)
    }

    /// `namespace/name:port`
    pub fn label(&self) -> String {
        format!("{}{}{}", self.service, if self.name.is_empty() { "" } else { ":" }, self.name)
    }
}

impl Site {
    /// Those clients of a cluster IP whose replies might not come back through this node.
    pub fn masqueraded_clients(&self) -> Option<Client> {
        if self.masquerade_all { Some(Client::Any) } else { self.pods.as_ref().map(|_| Client::NotPod) }
    }
}

/// The start of a name's SHA-256 in base 32, which upstream's chains are named by.
pub fn short_hash(name: &str, length: usize) -> String {
    let mut text =
        data_encoding::BASE32.encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, name.as_bytes()).as_ref());
    text.truncate(length);
    text
}
