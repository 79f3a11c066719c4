//! The HTTPS API, through which the API server reaches pods, and the health port.

mod auth;
pub mod explain;
mod health;
mod logs;
mod node_logs;
pub mod pod_resources;
mod reloaded;
mod routes;
mod stats;
mod streams;
mod tls;

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use axum::middleware;
use keelet_config::{Config, KubeletConfig};
use keelet_host::IoContext;
use keelet_model::Node;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use crate::client::ApiClient;
use crate::runtime::Runtime;
use crate::stats::Stats;
use crate::transport::http_server;
use crate::transport::http_server::listen;
use crate::{pod, supervisor};

/// What the routes read.
#[derive(Clone)]
pub struct Backend {
    pub config: Arc<Config>,
    pub pods: pod::PodStore,
    pub runtime: Runtime,
    pub stats: Arc<Stats>,
}

/// The ports, bound but not yet served.
pub struct Listeners {
    api: Option<TcpListener>,
    read_only: Option<TcpListener>,
    health: Option<TcpListener>,
}

/// The same, with the API's certificate and guard.
pub struct SecuredListeners {
    api: Option<(TcpListener, TlsAcceptor, auth::Guard)>,
    read_only: Option<TcpListener>,
    health: Option<TcpListener>,
}

/// As in Go, a name stands for its first IPv4 address, if it has one.
async fn resolve(host: &str) -> io::Result<IpAddr> {
    let found = tokio::net::lookup_host((host, 0)).await.on("resolve healthzBindAddress", host)?;
    let first = found.map(|address| address.ip()).min_by_key(IpAddr::is_ipv6);
    first.ok_or_else(|| io::Error::other(format!("healthzBindAddress {host} has no address")))
}

/// Fails if the health port could not be opened now.
pub async fn try_health_port(config: &KubeletConfig) -> io::Result<()> {
    listen(resolve(&config.healthz_bind_address).await?, config.healthz_port).await.map(drop)
}

impl Listeners {
    pub async fn bind(config: &KubeletConfig) -> io::Result<Self> {
        let mut api = None;
        let mut read_only = None;
        let mut health = None;
        if config.enable_server {
            api = Some(listen(config.address, config.port).await?);
        }
        if config.read_only_port > 0 {
            read_only = Some(listen(config.address, config.read_only_port).await?);
        }
        if config.healthz_port > 0 {
            health = Some(listen(resolve(&config.healthz_bind_address).await?, config.healthz_port).await?);
        }
        Ok(Self { api, read_only, health })
    }

    pub fn secure(
        self,
        config: &Config,
        api: &ApiClient,
        node: watch::Receiver<Option<Node>>,
    ) -> Result<SecuredListeners, keelet_config::Error> {
        let secure = |listener| {
            let guard = auth::Guard::new(config, api)?;
            Ok((listener, tls::acceptor(config, api, node)?, guard))
        };
        Ok(SecuredListeners { api: self.api.map(secure).transpose()?, read_only: self.read_only, health: self.health })
    }
}

impl SecuredListeners {
    pub fn serve(self, backend: Backend) {
        if let Some(listener) = self.read_only {
            supervisor::spawn_vital(
                "read-only port",
                http_server::serve(listener, None, routes::read_only().with_state(backend.clone())),
            );
        }
        if let Some((listener, tls, guard)) = self.api {
            let routes = routes::api(backend).layer(middleware::from_fn_with_state(Arc::new(guard), auth::check));
            supervisor::spawn_vital("HTTPS API", http_server::serve(listener, Some(tls), routes));
        }
        if let Some(listener) = self.health {
            supervisor::spawn_vital("health port", http_server::serve(listener, None, health::routes()));
        }
    }
}
