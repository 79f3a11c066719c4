//! Serves HTTP/1.1 and HTTP/2 over TCP, with or without TLS.

pub mod health;
pub mod long_query;

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use futures::TryFutureExt;
use http_body_util::BodyExt;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use keelet_host::lock;
use rustix::net::sockopt;
use rustls::pki_types::CertificateDer;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tower::ServiceExt;
use tower_http::compression::{CompressionLayer, CompressionLevel};
use tracing::{debug, warn};

use crate::supervisor;

const BACKLOG: u32 = 1024;
/// These are Go's values, which notice a dead peer after 150 s.
pub const KEEPALIVE_PERIOD: Duration = Duration::from_secs(15);
pub const KEEPALIVE_PROBES: u32 = 9;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// A connection that has had no open request for this long is shut down gracefully.
const IDLE_TIMEOUT: Duration = Duration::from_secs(70);
/// If it stays idle for this much longer, it is closed.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(5);
/// Limits a request's headers, and the part of a response that a client has yet to read.
const MAX_BUFFER_BYTES: usize = 128 << 10;

/// The certificate chain that a client has presented. The handshake proves only that the client holds the key, not that
/// the chain is trusted.
#[derive(Clone, Default)]
pub struct PeerCertificates(pub Arc<[CertificateDer<'static>]>);

/// The layer that compresses responses for clients that accept gzip.
pub fn gzip() -> CompressionLayer {
    CompressionLayer::new().quality(CompressionLevel::Fastest)
}

/// Listens on a TCP port. As in Go, `0.0.0.0` and `::` stand for both IP families where the kernel has both.
pub async fn listen(ip: IpAddr, port: u16) -> io::Result<TcpListener> {
    if ip.is_unspecified()
        && let Ok(listener) = listen_on_both_families(port)
    {
        return Ok(listener);
    }
    let address = SocketAddr::new(if ip.is_unspecified() { Ipv4Addr::UNSPECIFIED.into() } else { ip }, port);
    TcpListener::bind(address).await.map_err(|error| {
        let hint = if error.kind() == io::ErrorKind::AddrInUse { "; is another node agent running?" } else { "" };
        io::Error::new(error.kind(), format!("cannot listen on {address}: {error}{hint}"))
    })
}

fn listen_on_both_families(port: u16) -> io::Result<TcpListener> {
    let socket = TcpSocket::new_v6()?;
    // The sysctl net.ipv6.bindv6only would otherwise decide.
    sockopt::set_ipv6_v6only(&socket, false)?;
    socket.set_reuseaddr(true)?;
    socket.bind((Ipv6Addr::UNSPECIFIED, port).into())?;
    socket.listen(BACKLOG)
}

/// Makes the kernel end a silent connection whose peer has vanished without a reset.
fn keep_alive(stream: &TcpStream) -> io::Result<()> {
    sockopt::set_tcp_keepidle(stream, KEEPALIVE_PERIOD)?;
    sockopt::set_tcp_keepintvl(stream, KEEPALIVE_PERIOD)?;
    sockopt::set_tcp_keepcnt(stream, KEEPALIVE_PROBES)?;
    Ok(sockopt::set_socket_keepalive(stream, true)?)
}

/// Accepts connections forever, and serves each in a task of its own.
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
        let tls = tls.clone();
        let routes = routes.clone();
        supervisor::spawn_isolated("HTTP connection", async move {
            stream.set_nodelay(true).ok();
            keep_alive(&stream).ok();
            let Some(tls) = tls else { return serve_connection(stream, PeerCertificates::default(), routes).await };
            match timeout(HANDSHAKE_TIMEOUT, tls.accept(stream)).await.unwrap_or_else(|elapsed| Err(elapsed.into())) {
                Ok(stream) => {
                    let chain = PeerCertificates(stream.get_ref().1.peer_certificates().unwrap_or_default().into());
                    serve_connection(stream, chain, routes).await;
                }
                Err(error) => debug!(%peer, %error, "a TLS handshake failed"),
            }
        });
    }
}

async fn serve_connection(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    chain: PeerCertificates,
    routes: Router,
) {
    let Ok(Ok((stream, long_query))) = timeout(IDLE_TIMEOUT, long_query::extract(stream)).await else { return };
    let requests = watch::Sender::new(0);
    let long_query = Mutex::new(long_query);
    let service = service_fn(|mut request: http::Request<_>| {
        request.extensions_mut().insert(chain.clone());
        let query = lock(&long_query).take();
        if let Some(query) = query {
            request.extensions_mut().insert(query);
        }
        let open = OpenRequest::new(&requests);
        // The reply's body owns the guard, so that a followed log counts as an open request until it ends.
        let keep_open = move |error| (&open, error).1;
        routes.clone().oneshot(request).map_ok(|reply| reply.map(|body| body.map_err(keep_open)))
    });
    let mut server = auto::Builder::new(TokioExecutor::new());
    server.http1().header_read_timeout(None).max_buf_size(MAX_BUFFER_BYTES).title_case_headers(true);
    server.http2().max_header_list_size(MAX_BUFFER_BYTES as u32).max_send_buf_size(MAX_BUFFER_BYTES);
    server.http2().timer(TokioTimer::new()).keep_alive_interval(IDLE_TIMEOUT);
    let mut connection = std::pin::pin!(server.serve_connection_with_upgrades(TokioIo::new(stream), service));
    for limit in [IDLE_TIMEOUT, SHUTDOWN_GRACE] {
        tokio::select! {
            outcome = &mut connection => {
                return outcome.unwrap_or_else(|error| debug!(%error, "a connection ended badly"));
            }
            () = idle_for(limit, &requests) => connection.as_mut().graceful_shutdown(),
        }
    }
}

/// Returns once no request has been open for this long. Headers that never end do not count as an open request.
async fn idle_for(duration: Duration, requests: &watch::Sender<usize>) {
    let mut open = requests.subscribe();
    loop {
        drop(open.wait_for(|count| *count == 0).await);
        if timeout(duration, open.changed()).await.is_err() {
            return;
        }
    }
}

/// Counts a request as open until it is dropped.
struct OpenRequest(watch::Sender<usize>);

impl OpenRequest {
    fn new(requests: &watch::Sender<usize>) -> Self {
        requests.send_modify(|count| *count += 1);
        Self(requests.clone())
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}
