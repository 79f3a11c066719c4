//! A client for single HTTP/1.1 requests, each on a connection of its own.

pub mod dialer;
mod lenient_stream;

use std::io;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use http::header::{HOST, LOCATION, PROXY_AUTHORIZATION};
use http::{HeaderMap, HeaderValue, Method, Request, Response, Uri};
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper_rustls::ConfigBuilderExt;
use hyper_util::rt::TokioIo;
use keelet_host::with_causes;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;
use url::Url;

use self::dialer::{Proxies, bare_host, dial_directly};
use self::lenient_stream::LenientStream;
use super::tls;
use crate::supervisor;

pub const MAX_REDIRECTS: usize = 10;
/// Go limits only the size of a reply's headers. hyper needs a number as well, and clears room for that many at
/// each reply.
const MAX_HEADER_BYTES: usize = 10 << 20;
const MAX_HEADERS: usize = 1000;

/// The proxies and the TLS configuration for requests. It keeps no connections.
pub struct Client {
    proxies: Proxies,
    tls: Arc<ClientConfig>,
}

impl Client {
    /// The client for pods and the runtime. It uses no proxy, and does not verify their certificates, which no known
    /// authority has issued.
    pub fn local() -> &'static Self {
        static LOCAL: LazyLock<Client> = LazyLock::new(|| Client {
            proxies: Proxies::default(),
            tls: Arc::new(tls::client_for_pods().with_no_client_auth()),
        });
        &LOCAL
    }

    /// A client for other hosts, with the environment's proxies and the system's certificate authorities.
    pub fn public() -> Self {
        let tls = tls::client()
            .with_native_roots()
            .unwrap_or_else(|_| tls::client().with_root_certificates(rustls::RootCertStore::empty()));
        Self { proxies: Proxies::from_environment(), tls: Arc::new(tls.with_no_client_auth()) }
    }

    /// Sends a request without a body. The reply may be upgraded.
    pub async fn send(&self, method: Method, uri: Uri, mut headers: HeaderMap) -> io::Result<Response<Incoming>> {
        if !headers.contains_key(HOST) {
            let host = uri.authority().and_then(|authority| authority.as_str().rsplit('@').next());
            headers.insert(HOST, HeaderValue::from_str(host.unwrap_or_default()).map_err(io::Error::other)?);
        }
        let mut request = Request::new(Empty::<Bytes>::new());
        *request.method_mut() = method;
        *request.headers_mut() = headers;
        *request.uri_mut() = uri.path_and_query().cloned().map(Uri::from).unwrap_or_default();

        if uri.scheme_str() == Some("https") {
            let name = ServerName::try_from(bare_host(&uri).to_owned()).map_err(io::Error::other)?;
            let tcp = self.proxies.dial(uri).await?.into_inner();
            // A TLS session is large, and is boxed so that a plain request does not hold room for it.
            let send = async { send_on(TlsConnector::from(self.tls.clone()).connect(name, tcp).await?, request).await };
            return Box::pin(send).await;
        }
        let Some(proxy) = self.proxies.for_target(&uri) else {
            return send_on(dial_directly(uri).await?.into_inner(), request).await;
        };
        request.headers_mut().extend(proxy.basic_auth().map(|credentials| (PROXY_AUTHORIZATION, credentials.clone())));
        *request.uri_mut() = uri;
        send_on(dial_directly(proxy.uri().clone()).await?.into_inner(), request).await
    }

    /// A GET that follows redirects on the same host. One to another host is returned as the reply.
    pub async fn get(&self, uri: &Uri, headers: &HeaderMap) -> io::Result<Response<Incoming>> {
        let mut uri = uri.clone();
        for _ in 0..MAX_REDIRECTS {
            let reply = self.send(Method::GET, uri.clone(), headers.clone()).await?;
            match redirect(&uri, &reply) {
                Some(next) if next.host() == uri.host() => uri = next,
                _ => return Ok(reply),
            }
        }
        Err(io::Error::other(format!("stopped after {MAX_REDIRECTS} redirects")))
    }
}

/// Where the reply redirects to, if it does.
pub fn redirect(from: &Uri, reply: &Response<Incoming>) -> Option<Uri> {
    let location = reply.headers().get(LOCATION).filter(|_| reply.status().is_redirection())?;
    let from = Url::parse(&from.to_string()).ok()?;
    from.join(&String::from_utf8_lossy(location.as_bytes())).ok()?.as_str().parse().ok()
}

/// Reads the first `limit` bytes of a body, and drops the rest.
pub async fn read_prefix(mut body: Incoming, limit: usize) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    while start.len() < limit
        && let Some(frame) = body.frame().await
    {
        start.extend(frame.map_err(to_io_error)?.into_data().unwrap_or_default());
    }
    start.truncate(limit);
    Ok(start)
}

async fn send_on<T>(stream: T, request: Request<Empty<Bytes>>) -> io::Result<Response<Incoming>>
where
    T: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    let handshake = hyper::client::conn::http1::Builder::new()
        .title_case_headers(true)
        .allow_spaces_after_header_name_in_responses(true)
        .allow_obsolete_multiline_headers_in_responses(true)
        .ignore_invalid_headers_in_responses(true)
        .max_buf_size(MAX_HEADER_BYTES)
        .max_headers(MAX_HEADERS)
        .handshake(TokioIo::new(LenientStream::new(stream)))
        .await;
    let (mut sender, connection) = handshake.map_err(to_io_error)?;
    supervisor::spawn_isolated("HTTP client connection", connection.with_upgrades());
    sender.send_request(request).await.map_err(to_io_error)
}

fn to_io_error(error: hyper::Error) -> io::Error {
    io::Error::other(with_causes(&error))
}
