//! The TCP ports: the HTTPS API, the read-only port and the health port.
//!
//! They are bound, secured and served in three steps, so that a port or a certificate can refuse the start before the
//! node is changed.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use axum::{Router, middleware};
use keelet_config::{Config, KubeletConfig};
use keelet_host::IoContext;
use keelet_host::network::resolver;
use keelet_model::Node;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use super::auth::AuthFilter;
use super::state::ServerState;
use super::{auth, healthz, request_metrics, routes, tls};
use crate::client::ApiClient;
use crate::supervisor;
use crate::transport::http_server;
use crate::transport::http_server::listen;

/// The ports, bound but not yet served. A port that is turned off is `None`.
pub struct Listeners {
    api: Option<TcpListener>,
    read_only: Option<TcpListener>,
    health: Option<TcpListener>,
}

/// The bound ports, with the serving certificate and the authentication of the HTTPS API.
pub struct SecuredListeners {
    api: Option<(TcpListener, TlsAcceptor, AuthFilter)>,
    read_only: Option<TcpListener>,
    health: Option<TcpListener>,
}

/// Resolves `healthzBindAddress`. As in Go, a name stands for its first IPv4 address, if it has one.
async fn resolve(host: &str) -> io::Result<IpAddr> {
    let found = resolver::resolve(host, 0).await.on("resolve healthzBindAddress", host)?;
    let first = found.iter().map(|address| address.ip()).min_by_key(IpAddr::is_ipv6);
    first.ok_or_else(|| io::Error::other(format!("healthzBindAddress {host} has no address")))
}

/// Fails if the health port could not be opened now.
pub async fn try_health_port(config: &KubeletConfig) -> io::Result<()> {
    listen(resolve(&config.healthz_bind_address).await?, config.healthz_port).await.map(drop)
}

impl Listeners {
    /// Binds each port that `config` turns on.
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

    /// Loads the serving certificate and the client CA. `node` gives the addresses for a certificate request.
    pub fn secure(
        self,
        config: &Config,
        api: &ApiClient,
        node: watch::Receiver<Option<Node>>,
    ) -> Result<SecuredListeners, keelet_config::Error> {
        let secure = |listener| {
            let auth_filter = AuthFilter::new(config, api)?;
            Ok((listener, tls::acceptor(config, api, node)?, auth_filter))
        };
        Ok(SecuredListeners { api: self.api.map(secure).transpose()?, read_only: self.read_only, health: self.health })
    }
}

impl SecuredListeners {
    /// Starts a task for each port. `plugin_routes` are those that other parts serve for `kubectl keelet`.
    pub fn serve(self, server: ServerState, plugin_routes: Router) {
        let with_metrics = |server_type| middleware::from_fn_with_state(server_type, request_metrics::record);
        if let Some(listener) = self.read_only {
            let routes = routes::read_only().with_state(server.clone()).layer(with_metrics("readonly"));
            supervisor::spawn_vital("read-only port", http_server::serve(listener, None, routes));
        }
        if let Some((listener, tls, auth_filter)) = self.api {
            let routes = routes::api(server, plugin_routes)
                .layer(middleware::from_fn_with_state(Arc::new(auth_filter), auth::filter));
            supervisor::spawn_vital(
                "HTTPS API",
                http_server::serve(listener, Some(tls), routes.layer(with_metrics("readwrite"))),
            );
        }
        if let Some(listener) = self.health {
            supervisor::spawn_vital("health port", http_server::serve(listener, None, healthz::routes()));
        }
    }
}
