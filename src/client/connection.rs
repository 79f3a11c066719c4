//! Authenticated HTTP/2 connections to the API server, as a kubeconfig describes them.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http::header::AUTHORIZATION;
use http::{HeaderMap, Request, Response, StatusCode, Uri};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder, MaybeHttpsStream};
use hyper_util::client::legacy::Client;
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

use super::contact::Contact;
use super::credentials::{Credentials, Identity, Kubeconfig};
use crate::transport::http_client::dialer::Proxies;

/// The API server allows 100 streams on a connection, and each watch holds one for minutes.
const STREAMS_PER_CONNECTION: usize = 90;
/// A ping follows this much silence, so a connection that carries the lease needs none while it works.
const PING_PERIOD: Duration = Duration::from_secs(15);
const PING_TIMEOUT: Duration = Duration::from_secs(15);
/// For TCP and TLS together. A load balancer with no server behind it may accept a connection and say nothing.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

type Connector = BoxCloneSyncService<Uri, MaybeHttpsStream<TokioIo<TcpStream>>, BoxError>;
/// One connection. Its reference count is its number of open streams.
type Lane = Arc<Client<Connector, Full<Bytes>>>;

pub struct Connection {
    pub contact: Contact,
    server: Uri,
    server_name: Option<ServerName<'static>>,
    trust: ConfigBuilder<ClientConfig, WantsClientCert>,
    proxies: Proxies,
    headers: HeaderMap,
    credentials: Credentials,
    lanes: Mutex<Lanes>,
    /// Once set, it gets all requests.
    #[cfg(test)]
    pub(super) fake: std::sync::OnceLock<tokio::sync::mpsc::UnboundedSender<super::fake::Call>>,
}

#[derive(Default)]
struct Lanes {
    /// The certificate that they have shown.
    identity: Option<Identity>,
    open: Vec<Lane>,
}

impl Connection {
    pub fn new(kubeconfig: &Kubeconfig, credentials: Credentials) -> Result<Arc<Self>, keelet_config::Error> {
        Ok(Arc::new(Self {
            contact: Contact::default(),
            server: kubeconfig.server()?,
            server_name: kubeconfig.server_name()?,
            trust: kubeconfig.trust()?,
            proxies: kubeconfig.cluster.proxy_url.as_deref().map_or_else(Proxies::from_environment, Proxies::always),
            headers: kubeconfig.impersonation()?,
            credentials,
            lanes: Mutex::default(),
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
        let lane = self.lane_with_room(credential.identity.as_ref());
        let mut reply = lane.request(request).await?;
        if reply.status() == StatusCode::UNAUTHORIZED {
            self.credentials.doubt(&credential).await;
        }
        reply.extensions_mut().insert(lane);
        Ok(reply)
    }

    /// Gives later requests new connections, in case the present ones are dead. Those close with their last stream.
    pub fn reconnect(&self) {
        lock(&self.lanes).open.clear();
    }

    fn lane_with_room(&self, identity: Option<&Identity>) -> Lane {
        let mut lanes = lock(&self.lanes);
        // A new certificate needs new connections. The old ones close with their last stream, so no request is lost.
        if lanes.identity.as_ref() != identity {
            *lanes = Lanes { identity: identity.cloned(), open: Vec::new() };
        }
        if let Some(lane) = lanes.open.iter().find(|lane| Arc::strong_count(lane) <= STREAMS_PER_CONNECTION) {
            return lane.clone();
        }
        let client = Client::builder(TokioExecutor::new())
            .timer(TokioTimer::new())
            .pool_idle_timeout(None)
            .http2_keep_alive_interval(PING_PERIOD)
            .http2_keep_alive_timeout(PING_TIMEOUT)
            .http2_keep_alive_while_idle(true)
            .build(self.connector(identity));
        lanes.open.push_mut(Arc::new(client)).clone()
    }

    fn connector(&self, identity: Option<&Identity>) -> Connector {
        let trust = self.trust.clone();
        let tls = match identity {
            Some(own) => trust.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(own.pair.clone()))),
            None => trust.with_no_client_auth(),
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
