//! Authenticated HTTP/2 connections to the API server, as a kubeconfig describes them.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response, Uri};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use kube::client::ConfigExt;
use kube::config::{KubeConfigOptions, Kubeconfig};
use tokio::net::TcpStream;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, ServiceBuilder};

use crate::host::lock;
use crate::host::proxy::Proxies;

/// The API server allows 100 streams on a connection, and each watch holds one for minutes.
const STREAMS_PER_CONNECTION: usize = 90;
const PING_PERIOD: Duration = Duration::from_secs(25);
const PING_TIMEOUT: Duration = Duration::from_secs(15);

/// Takes a request with only a path. A reply's stream counts as open until its extensions are dropped.
pub type Connection = BoxCloneSyncService<Request<Full<Bytes>>, Response<Incoming>, BoxError>;
type Connector = HttpsConnector<BoxCloneSyncService<Uri, TokioIo<TcpStream>, std::io::Error>>;
type Lane = Arc<Client<Connector, Full<Bytes>>>;

pub async fn from_kubeconfig(path: &Path) -> Result<Connection, BoxError> {
    let file = Kubeconfig::read_from(path)?;
    let named_proxy =
        file.clusters.iter().any(|named| named.cluster.as_ref().is_some_and(|one| one.proxy_url.is_some()));
    let config = kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?;
    let proxies = match &config.proxy_url {
        Some(proxy) if named_proxy => Proxies::always(&proxy.to_string()),
        _ => Proxies::from_environment(),
    };
    let dialer = tower::service_fn(move |target| {
        let proxies = proxies.clone();
        async move { proxies.dial(target).await }
    });
    let mut https = HttpsConnectorBuilder::new().with_tls_config(config.rustls_client_config()?).https_or_http();
    if let Some(name) = config.tls_server_name.clone() {
        https = https.with_server_name_resolver(FixedServerNameResolver::new(name.try_into()?));
    }
    let lanes = Arc::new(Lanes {
        connector: https.enable_http1().enable_http2().wrap_connector(BoxCloneSyncService::new(dialer)),
        open: Mutex::default(),
    });
    let send = move |request| {
        let lane = lanes.with_room();
        async move {
            let mut reply = lane.request(request).await?;
            reply.extensions_mut().insert(lane);
            Ok::<_, BoxError>(reply)
        }
    };
    let layers = ServiceBuilder::new().layer(config.base_uri_layer()).option_layer(config.auth_layer()?);
    Ok(BoxCloneSyncService::new(layers.layer(config.extra_headers_layer()?).service_fn(send)))
}

/// One connection each. A lane's reference count is its number of open streams.
struct Lanes {
    connector: Connector,
    open: Mutex<Vec<Lane>>,
}

impl Lanes {
    fn with_room(&self) -> Lane {
        let mut open = lock(&self.open);
        if let Some(lane) = open.iter().find(|lane| Arc::strong_count(lane) <= STREAMS_PER_CONNECTION) {
            return lane.clone();
        }
        let client = Client::builder(TokioExecutor::new())
            .timer(TokioTimer::new())
            .pool_idle_timeout(None)
            .http2_keep_alive_interval(PING_PERIOD)
            .http2_keep_alive_timeout(PING_TIMEOUT)
            .http2_keep_alive_while_idle(true)
            .build(self.connector.clone());
        open.push_mut(Arc::new(client)).clone()
    }
}
