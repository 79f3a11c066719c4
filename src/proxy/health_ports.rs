//! Each `healthCheckNodePort`, which tells a load balancer whether this node has endpoints of a Service.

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
use tracing::warn;

use super::health::{Health, status_code};
use super::model::{Changes, Name, Site};
use crate::client::events::EventRecorder;
use crate::supervisor;
use crate::transport::http_server;

type Key = (IpFamily, u16);

/// The Service that a port speaks for, and the addresses of its ready endpoints on this node.
type Answers = BTreeMap<Key, (Name, BTreeSet<IpAddr>)>;

pub struct HealthPorts {
    health: watch::Receiver<Health>,
    events: EventRecorder,
    planned: Answers,
    /// What is planned, less the endpoints whose rules have not been written.
    answers: watch::Sender<Answers>,
    is_behind: bool,
    /// `None` where the port could not be opened.
    servers: BTreeMap<SocketAddr, Option<AbortOnDropHandle<()>>>,
}

impl HealthPorts {
    pub fn new(health: watch::Receiver<Health>, events: EventRecorder) -> Self {
        let (planned, answers) = Default::default();
        Self { health, events, planned, answers, is_behind: false, servers: BTreeMap::new() }
    }

    /// `unwritten` are the families whose rules are behind. Returns whether any health port is concerned.
    pub fn note(&mut self, changes: &Changes, unwritten: &[IpFamily]) -> bool {
        for port in &changes.old {
            port.health_port.and_then(|number| self.planned.remove(&(port.family, number)));
        }
        for (port, number) in changes.new.iter().filter_map(|port| Some((port, port.health_port?))) {
            let (_, ips) = self.planned.entry((port.family, number)).or_insert((port.service.clone(), BTreeSet::new()));
            ips.extend(port.endpoints.local.iter().filter(|_| port.endpoints.local_are_ready).map(SocketAddr::ip));
        }
        let is_concerned = changes.old.iter().chain(&changes.new).any(|port| port.health_port.is_some());
        if is_concerned || self.is_behind {
            let mut answers = self.planned.clone();
            for (key, (_, ips)) in answers.iter_mut().filter(|((family, _), _)| unwritten.contains(family)) {
                ips.retain(|ip| self.answers.borrow().get(key).is_some_and(|(_, written)| written.contains(ip)));
            }
            self.is_behind = answers != self.planned;
            self.answers.send_replace(answers);
        }
        is_concerned
    }

    /// Opens and closes ports, and tries again those that were taken.
    pub fn listen(&mut self, sites: &[Site]) {
        let mut wanted = BTreeMap::new();
        for (&(family, number), (service, _)) in &self.planned {
            let ips = match sites.iter().find(|site| site.family == family).and_then(|site| site.node_port_ips.clone())
            {
                Some(ips) => ips,
                // A load balancer may check in another family than the Service's.
                None => sites
                    .iter()
                    .filter(|site| site.node_port_ips.is_none())
                    .map(|site| site.family.unspecified())
                    .collect(),
            };
            wanted.extend(ips.into_iter().map(|ip| (SocketAddr::new(ip, number), service.clone())));
        }
        self.servers.retain(|address, _| wanted.contains_key(address));
        for (address, service) in wanted {
            match self.servers.get(&address) {
                Some(Some(_)) => {}
                tried => {
                    let listener = bind(address).inspect_err(|error| {
                        if tried.is_none() {
                            warn!(%service, %address, %error, "cannot open the healthCheckNodePort; trying again");
                            let (namespace, name) = service.parts();
                            let message = format!("cannot open the healthCheckNodePort on {address}: {error}");
                            self.events
                                .about_service(namespace, name)
                                .warning("FailedToStartServiceHealthcheck", message);
                        }
                    });
                    let server = listener.ok().map(|listener| http_server::serve(listener, None, self.routes(address)));
                    self.servers.insert(
                        address,
                        server
                            .map(|server| supervisor::spawn("health check node port", server))
                            .map(AbortOnDropHandle::new),
                    );
                }
            }
        }
    }

    fn routes(&self, address: SocketAddr) -> Router {
        let health = self.health.clone();
        let answers = self.answers.subscribe();
        let key = (IpFamily::of(address.ip()), address.port());
        Router::new().fallback(async move || answer(&answers.borrow(), key, health.borrow().is_live(Instant::now())))
    }
}

fn answer(answers: &Answers, key: Key, is_healthy: bool) -> impl IntoResponse + use<> {
    let in_other_family = || answers.get(&(key.0.pick(IpFamily::V6, IpFamily::V4), key.1));
    let ((namespace, name), count) =
        answers.get(&key).or_else(in_other_family).map(|(name, ips)| (name.parts(), ips.len())).unwrap_or_default();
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
