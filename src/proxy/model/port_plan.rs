//! The plan for one port of a Service in one IP family. The back ends only translate it into rules.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use ipnet::IpNet;
use keelet_host::network::ip_family::IpFamily;
use keelet_model::Protocol;

use super::{NamespacedName, NodeFacts, TrafficPolicy};

/// Which addresses one Service port has, and where their traffic goes.
#[derive(Clone, Debug, PartialEq)]
pub struct PortPlan {
    pub service: NamespacedName,
    pub name: Box<str>,
    pub protocol: Protocol,
    pub family: IpFamily,
    /// Sorted, and without the addresses that another Service has won.
    pub frontends: Box<[Frontend]>,
    pub internal_policy: TrafficPolicy,
    pub external_policy: TrafficPolicy,
    /// If set, the load balancer IPs accept only these sources. An empty list admits nobody.
    pub source_ranges: Option<Box<[IpNet]>>,
    pub affinity_seconds: Option<u32>,
    pub health_check_node_port: Option<u16>,
    pub endpoints: Endpoints,
}

/// A port's endpoints, by what they are used for. Each list is sorted.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Endpoints {
    /// The endpoints of the Cluster policy, after topology hints.
    pub cluster: Box<[SocketAddr]>,
    /// The endpoints of the Local policy. Empty unless the Service has that policy.
    pub local: Box<[SocketAddr]>,
    /// Whether `local` holds ready endpoints, rather than terminating ones as a fallback.
    pub local_are_ready: bool,
    /// The endpoints that are not known to be on another node, and so may reach themselves through this node's rules.
    pub hairpin_candidates: Box<[SocketAddr]>,
    /// The endpoints that may keep their UDP flows. Empty for other protocols.
    pub serving: Box<[SocketAddr]>,
}

/// An address that clients connect to. A node port that is served on all of the node's addresses has the unspecified
/// IP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Frontend {
    pub address: SocketAddr,
    pub kind: FrontendKind,
}

/// Where a frontend comes from. If two frontends have the same address, the earlier variant wins.
///
/// `keelet explain` prints the variants' names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FrontendKind {
    ClusterIp,
    LoadBalancer,
    ExternalIp,
    NodePort,
}

/// What happens to a new connection to a frontend.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Forward(TrafficPolicy),
    /// There are endpoints, but the traffic policy allows none of them.
    Drop,
    /// There is no usable endpoint anywhere.
    Reject,
}

/// Where a connection comes from, as far as a rule can tell.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Client {
    Any,
    Pod,
    NotPod,
    Node,
}

/// How one class of clients of the external frontends is served. The first route that matches applies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ExternalRoute {
    pub client: Client,
    pub masquerade: bool,
    pub to: TrafficPolicy,
}

impl PortPlan {
    /// For an external frontend, this is the action for clients from outside the cluster.
    pub fn action(&self, kind: FrontendKind) -> Action {
        let policy = if kind == FrontendKind::ClusterIp { self.internal_policy } else { self.external_policy };
        match self.endpoints_in(policy) {
            _ if self.endpoints.cluster.is_empty() => Action::Reject,
            [] => Action::Drop,
            _ => Action::Forward(policy),
        }
    }

    pub fn endpoints_in(&self, policy: TrafficPolicy) -> &[SocketAddr] {
        match policy {
            TrafficPolicy::Cluster => &self.endpoints.cluster,
            TrafficPolicy::Local => &self.endpoints.local,
        }
    }

    pub fn cluster_ip(&self) -> Option<SocketAddr> {
        self.frontends.iter().find(|frontend| frontend.kind == FrontendKind::ClusterIp).map(|frontend| frontend.address)
    }

    /// Whether the port has a node port, an external IP or a load balancer IP.
    pub fn is_external(&self) -> bool {
        self.frontends.iter().any(|frontend| frontend.kind != FrontendKind::ClusterIp)
    }

    /// Whether `loadBalancerSourceRanges` restricts the frontends of this kind.
    pub fn has_firewall(&self, kind: FrontendKind) -> bool {
        kind == FrontendKind::LoadBalancer && self.source_ranges.is_some()
    }

    pub fn allowed_sources(&self) -> &[IpNet] {
        self.source_ranges.as_deref().unwrap_or_default()
    }

    /// A Local policy applies only to clients outside the cluster. Pods and the node reach all endpoints directly, as
    /// they would have through the load balancer.
    pub fn external_routes(&self, facts: &NodeFacts) -> Vec<ExternalRoute> {
        let route = |client, masquerade, to| ExternalRoute { client, masquerade, to };
        let mut routes = match self.external_policy {
            _ if !self.is_external() => Vec::new(),
            TrafficPolicy::Cluster => vec![route(Client::Any, true, TrafficPolicy::Cluster)],
            TrafficPolicy::Local => vec![
                route(Client::Pod, false, TrafficPolicy::Cluster),
                route(Client::Node, true, TrafficPolicy::Cluster),
                route(Client::Any, false, TrafficPolicy::Local),
            ],
        };
        routes.retain(|route| route.client != Client::Pod || facts.local_detector.is_some());
        routes.retain(|route| !self.endpoints_in(route.to).is_empty());
        routes
    }

    /// The policies to whose endpoints some client is forwarded.
    pub fn policies_in_use(&self, facts: &NodeFacts) -> impl Iterator<Item = TrafficPolicy> {
        let routes = self.external_routes(facts);
        let internal = self.cluster_ip().map(|_| self.action(FrontendKind::ClusterIp));
        let is_used = move |policy: &TrafficPolicy| {
            internal == Some(Action::Forward(*policy)) || routes.iter().any(|route| route.to == *policy)
        };
        [TrafficPolicy::Cluster, TrafficPolicy::Local].into_iter().filter(is_used)
    }

    pub fn endpoints_in_use(&self, facts: &NodeFacts) -> BTreeSet<SocketAddr> {
        self.policies_in_use(facts).flat_map(|policy| self.endpoints_in(policy)).copied().collect()
    }

    /// The clients of the cluster IP that are masqueraded when `policy` is the internal one, together with that
    /// address.
    pub fn cluster_ip_masquerade(&self, policy: TrafficPolicy, facts: &NodeFacts) -> Option<(Client, SocketAddr)> {
        facts.masqueraded_clients().zip(self.cluster_ip()).filter(|_| policy == self.internal_policy)
    }

    /// The port's name as kube-proxy writes it: `namespace/name:port`.
    pub fn label(&self) -> String {
        format!("{}{}{}", self.service, if self.name.is_empty() { "" } else { ":" }, self.name)
    }
}

impl NodeFacts {
    /// The clients of a cluster IP that have to be masqueraded, because replies to them might not pass through this
    /// node.
    pub fn masqueraded_clients(&self) -> Option<Client> {
        if self.masquerade_all { Some(Client::Any) } else { self.local_detector.as_ref().map(|_| Client::NotPod) }
    }
}
