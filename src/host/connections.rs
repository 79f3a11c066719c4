//! Accepting connections, in HTTP/1.1 or 2, with or without TLS.

use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use rustls::pki_types::CertificateDer;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tower::ServiceExt;
use tracing::{debug, warn};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Also how long a connection may idle between requests.
const HEADER_TIMEOUT: Duration = Duration::from_secs(90);

/// The chain that a client has shown. It has proved that it holds the key, and nothing else.
#[derive(Clone, Default)]
pub struct ClientChain(pub Arc<[CertificateDer<'static>]>);

/// As in Go, `0.0.0.0` stands for both families where the kernel has both.
pub async fn listen(ip: IpAddr, port: u16) -> io::Result<TcpListener> {
    if ip.is_unspecified()
        && let Ok(listener) = TcpListener::bind((Ipv6Addr::UNSPECIFIED, port)).await
    {
        return Ok(listener);
    }
    let address = SocketAddr::new(ip, port);
    TcpListener::bind(address).await.map_err(|error| {
        let hint = if error.kind() == io::ErrorKind::AddrInUse { "; is another node agent running?" } else { "" };
        io::Error::new(error.kind(), format!("cannot listen on {address}: {error}{hint}"))
    })
}

pub async fn serve(listener: TcpListener, tls: Option<TlsAcceptor>, routes: Router) {
    loop {
        let (stream, peer) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                warn!(%error, "cannot accept a connection");
                sleep(Duration::from_secs(1)).await;
                continue;
            }
        };
        let (tls, routes) = (tls.clone(), routes.clone());
        tokio::spawn(async move {
            stream.set_nodelay(true).ok();
            let Some(tls) = tls else { return converse(stream, ClientChain::default(), routes).await };
            match timeout(HANDSHAKE_TIMEOUT, tls.accept(stream)).await.unwrap_or_else(|late| Err(late.into())) {
                Ok(stream) => {
                    let chain = ClientChain(stream.get_ref().1.peer_certificates().unwrap_or_default().into());
                    converse(stream, chain, routes).await;
                }
                Err(error) => debug!(%peer, %error, "a TLS handshake failed"),
            }
        });
    }
}

async fn converse(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, chain: ClientChain, routes: Router) {
    let service = service_fn(move |mut request: http::Request<_>| {
        request.extensions_mut().insert(chain.clone());
        routes.clone().oneshot(request)
    });
    let mut server = auto::Builder::new(TokioExecutor::new());
    server.http1().timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT).title_case_headers(true);
    server.http2().timer(TokioTimer::new()).keep_alive_interval(HEADER_TIMEOUT);
    if let Err(error) = server.serve_connection_with_upgrades(TokioIo::new(stream), service).await {
        debug!(%error, "a connection ended badly");
    }
}
