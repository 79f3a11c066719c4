//! Authenticated HTTP/2 connections to the API server, as a kubeconfig describes them.

use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http::header::AUTHORIZATION;
use http::{HeaderMap, Request, Response, StatusCode, Uri};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder, MaybeHttpsStream};
use hyper_util::client::legacy::connect::capture_connection;
use hyper_util::client::legacy::{self, Client};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use keelet_host::lock;
use rustls::client::WantsClientCert;
use rustls::pki_types::ServerName;
use rustls::sign::SingleCertAndKey;
use rustls::{ClientConfig, ConfigBuilder};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, ServiceExt};

use super::credentials::{CredentialProvider, Identity, Kubeconfig};
use super::reachability::Reachability;
use crate::transport::http_client::dialer::Proxies;

/// The API server allows 100 streams on a connection, and each watch holds one for minutes.
const STREAMS_PER_CONNECTION: usize = 90;
/// A ping is sent after this much silence, so a healthy connection that carries the Lease's renewals needs none.
const PING_PERIOD: Duration = Duration::from_secs(15);
const PING_TIMEOUT: Duration = Duration::from_secs(15);
/// Covers the TCP and TLS handshakes together. A load balancer with no back end may accept a connection and stay
/// silent.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// A request waits this long for the connection that another is making, and then dials by itself.
const MAX_WAIT_FOR_DIAL: Duration = Duration::from_secs(2);

type Connector = BoxCloneSyncService<Uri, MaybeHttpsStream<TokioIo<TcpStream>>, BoxError>;

/// A client with one HTTP/2 connection. Each open stream holds a reference, so the reference count tells their number.
struct Http2Client {
    client: Client<Connector, Full<Bytes>>,
    /// A request holds this until it has a connection.
    turn_to_dial: tokio::sync::Mutex<()>,
}

impl Http2Client {
    /// Only the handshake shows that the server speaks HTTP/2, so until then hyper would dial for each request, and then
    /// throw all connections but one away. Handshakes are much of what a restart of many nodes costs the API server.
    async fn request(&self, mut request: Request<Full<Bytes>>) -> Result<Response<Incoming>, legacy::Error> {
        let turn = timeout(MAX_WAIT_FOR_DIAL, self.turn_to_dial.lock()).await;
        let mut connection = capture_connection(&mut request);
        let mut reply = pin!(self.client.request(request));
        tokio::select! {
            outcome = &mut reply => return outcome,
            () = async { drop(connection.wait_for_connection_metadata().await) } => drop(turn),
        }
        reply.await
    }
}

/// The transport to one API server. It authenticates each request, and opens as many HTTP/2 connections as it needs.
pub struct Connection {
    pub reachability: Reachability,
    server: Uri,
    server_name: Option<ServerName<'static>>,
    tls_config: ConfigBuilder<ClientConfig, WantsClientCert>,
    proxies: Proxies,
    headers: HeaderMap,
    credentials: CredentialProvider,
    pool: Mutex<Pool>,
    /// Once this is set, the fake server gets all requests.
    #[cfg(test)]
    pub(super) fake: std::sync::OnceLock<tokio::sync::mpsc::UnboundedSender<super::fake::Call>>,
}

#[derive(Default)]
struct Pool {
    /// The client certificate that the open connections have presented.
    identity: Option<Identity>,
    open: Vec<Arc<Http2Client>>,
}

impl Connection {
    pub fn new(kubeconfig: &Kubeconfig, credentials: CredentialProvider) -> Result<Arc<Self>, keelet_config::Error> {
        Ok(Arc::new(Self {
            reachability: Reachability::default(),
            server: kubeconfig.server()?,
            server_name: kubeconfig.server_name()?,
            tls_config: kubeconfig.tls_config()?,
            proxies: kubeconfig.cluster.proxy_url.as_deref().map_or_else(Proxies::from_environment, Proxies::always),
            headers: kubeconfig.impersonation()?,
            credentials,
            pool: Mutex::default(),
            #[cfg(test)]
            fake: Default::default(),
        }))
    }

    pub fn host(&self) -> &str {
        self.server.authority().map_or("", |authority| authority.as_str())
    }

    pub fn url(&self, path: &str) -> String {
        format!("{}{path}", self.server.to_string().trim_end_matches('/'))
    }

    /// The reply's stream counts as open until its extensions are dropped.
    pub async fn send(&self, mut request: Request<Full<Bytes>>) -> Result<Response<Incoming>, BoxError> {
        #[cfg(test)]
        if let Some(calls) = self.fake.get() {
            return super::fake::send(calls, request).await;
        }
        let credential = self.credentials.current().await?;
        request.headers_mut().extend(self.headers.clone());
        request.headers_mut().extend(credential.authorization.clone().map(|value| (AUTHORIZATION, value)));
        let client = self.client_with_free_stream(credential.identity.as_ref());
        let mut reply = client.request(request).await?;
        if reply.status() == StatusCode::UNAUTHORIZED {
            self.credentials.invalidate(&credential).await;
        }
        reply.extensions_mut().insert(client);
        Ok(reply)
    }

    /// Gives later requests new connections, in case the present ones are dead. Those close with their last stream.
    pub fn reconnect(&self) {
        lock(&self.pool).open.clear();
    }

    fn client_with_free_stream(&self, identity: Option<&Identity>) -> Arc<Http2Client> {
        let mut pool = lock(&self.pool);
        // A new certificate needs new connections. The old ones close with their last stream, so no request is lost.
        if pool.identity.as_ref() != identity {
            *pool = Pool { identity: identity.cloned(), open: Vec::new() };
        }
        if let Some(client) = pool.open.iter().find(|client| Arc::strong_count(client) <= STREAMS_PER_CONNECTION) {
            return client.clone();
        }
        let client = Client::builder(TokioExecutor::new())
            .timer(TokioTimer::new())
            .pool_idle_timeout(None)
            .http2_keep_alive_interval(PING_PERIOD)
            .http2_keep_alive_timeout(PING_TIMEOUT)
            .http2_keep_alive_while_idle(true)
            .build(self.connector(identity));
        pool.open.push_mut(Arc::new(Http2Client { client, turn_to_dial: Default::default() })).clone()
    }

    fn connector(&self, identity: Option<&Identity>) -> Connector {
        let tls_config = self.tls_config.clone();
        let tls = match identity {
            Some(own) => tls_config.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(own.pair.clone()))),
            None => tls_config.with_no_client_auth(),
        };
        let mut https = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
        if let Some(name) = self.server_name.clone() {
            https = https.with_server_name_resolver(FixedServerNameResolver::new(name));
        }
        let proxies = self.proxies.clone();
        let dialer = tower::service_fn(move |target| {
            let proxies = proxies.clone();
            async move { proxies.dial(target).await }
        });
        let https = https.enable_http1().enable_http2().wrap_connector(BoxCloneSyncService::new(dialer));
        BoxCloneSyncService::new(tower::service_fn(move |target: Uri| {
            let connecting = timeout(CONNECT_TIMEOUT, https.clone().oneshot(target));
            async {
                connecting.await.unwrap_or_else(|_| Err(format!("no handshake within {CONNECT_TIMEOUT:?}").into()))
            }
        }))
    }
}
