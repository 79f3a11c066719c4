//! Serves each Service's `healthCheckNodePort`, which tells a load balancer whether this node has endpoints of it.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, SocketAddr};

use axum::response::IntoResponse;
use axum::{Json, Router};
use keelet_host::network::ip_family::IpFamily;
use serde_json::json;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::health::{Health, status_code};
use super::model::{Changes, NamespacedName, NodeFacts};
use crate::client::events::EventRecorder;
use crate::problems::{Problem, ProblemGuard};
use crate::supervisor;
use crate::transport::http_server;

type PortKey = (IpFamily, u16);

/// For each port, the Service that it reports on, and the addresses of its ready endpoints on this node.
type LocalEndpoints = BTreeMap<PortKey, (NamespacedName, BTreeSet<IpAddr>)>;

/// The listeners of all health check node ports, and what they answer.
pub struct HealthCheckNodePorts {
    health: watch::Receiver<Health>,
    events: EventRecorder,
    planned: LocalEndpoints,
    /// What the ports report: `planned`, without the endpoints whose rules have not been written yet.
    reported: watch::Sender<LocalEndpoints>,
    /// Whether `reported` differs from `planned`.
    is_behind: bool,
    /// A port that could not be opened has its problem in place of a server.
    servers: BTreeMap<SocketAddr, Result<AbortOnDropHandle<()>, ProblemGuard>>,
}

impl HealthCheckNodePorts {
    pub fn new(health: watch::Receiver<Health>, events: EventRecorder) -> Self {
        Self {
            health,
            events,
            planned: LocalEndpoints::new(),
            reported: watch::Sender::default(),
            is_behind: false,
            servers: BTreeMap::new(),
        }
    }

    /// Updates the answers. `unwritten` lists the families whose last sync failed. Returns whether any changed Service
    /// has a health check node port.
    pub fn record_changes(&mut self, changes: &Changes, unwritten: &[IpFamily]) -> bool {
        for port in &changes.old {
            if let Some(number) = port.health_check_node_port {
                self.planned.remove(&(port.family, number));
            }
        }
        for (port, number) in changes.new.iter().filter_map(|port| Some((port, port.health_check_node_port?))) {
            let (_, ips) = self.planned.entry((port.family, number)).or_insert((port.service.clone(), BTreeSet::new()));
            ips.extend(port.endpoints.local.iter().filter(|_| port.endpoints.local_are_ready).map(SocketAddr::ip));
        }
        let is_affected = changes.old.iter().chain(&changes.new).any(|port| port.health_check_node_port.is_some());
        if is_affected || self.is_behind {
            let mut reported = self.planned.clone();
            for (key, (_, ips)) in reported.iter_mut().filter(|((family, _), _)| unwritten.contains(family)) {
                ips.retain(|ip| self.reported.borrow().get(key).is_some_and(|(_, written)| written.contains(ip)));
            }
            self.is_behind = reported != self.planned;
            self.reported.send_replace(reported);
        }
        is_affected
    }

    /// Opens and closes listeners to match the plan, and tries again to open those that failed.
    pub fn listen(&mut self, node_facts: &[NodeFacts]) {
        let mut wanted = BTreeMap::new();
        for (&(family, number), (service, _)) in &self.planned {
            let facts = node_facts.iter().find(|facts| facts.family == family);
            let ips = match facts.and_then(|facts| facts.node_port_ips.clone()) {
                Some(ips) => ips,
                // A load balancer may check in another family than the Service's.
                None => node_facts
                    .iter()
                    .filter(|facts| facts.node_port_ips.is_none())
                    .map(|facts| facts.family.unspecified())
                    .collect(),
            };
            wanted.extend(ips.into_iter().map(|ip| (SocketAddr::new(ip, number), service.clone())));
        }
        self.servers.retain(|address, _| wanted.contains_key(address));
        for (address, service) in wanted {
            if self.servers.get(&address).is_some_and(Result::is_ok) {
                continue;
            }
            match bind(address) {
                Ok(listener) => {
                    let server = http_server::serve(listener, None, self.routes(address));
                    let task = AbortOnDropHandle::new(supervisor::spawn("health check node port", server));
                    self.servers.insert(address, Ok(task));
                }
                Err(error) if !self.servers.contains_key(&address) => {
                    let problem = self.report_failure(&service, address, &error);
                    self.servers.insert(address, Err(problem));
                }
                Err(_) => {}
            }
        }
    }

    fn report_failure(&self, service: &NamespacedName, address: SocketAddr, error: &io::Error) -> ProblemGuard {
        let (namespace, name) = service.parts();
        let message = format!("cannot open the healthCheckNodePort on {address}: {error}");
        self.events.about_service(namespace, name).warning("FailedToStartServiceHealthcheck", message);
        let problem = Problem::HealthCheckPortTaken.about(format!("{service} on {address}"));
        problem.report(error);
        problem
    }

    fn routes(&self, address: SocketAddr) -> Router {
        let health = self.health.clone();
        let reported = self.reported.subscribe();
        let key = (IpFamily::of(address.ip()), address.port());
        Router::new().fallback(async move || respond(&reported.borrow(), key, health.borrow().is_live(Instant::now())))
    }
}

fn respond(reported: &LocalEndpoints, (family, port): PortKey, is_healthy: bool) -> impl IntoResponse + use<> {
    let in_other_family = || reported.get(&(family.pick(IpFamily::V6, IpFamily::V4), port));
    let ((namespace, name), count) = reported
        .get(&(family, port))
        .or_else(in_other_family)
        .map(|(name, ips)| (name.parts(), ips.len()))
        .unwrap_or_default();
    let body = json!({
        "service": {"namespace": namespace, "name": name},
        "localEndpoints": count,
        "serviceProxyHealthy": is_healthy,
    });
    (status_code(is_healthy && count > 0), [("X-Load-Balancing-Endpoint-Weight", count.to_string())], Json(body))
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    if address.is_ipv6() {
        rustix::net::sockopt::set_ipv6_v6only(&socket, true)?;
    }
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(1024)
}
