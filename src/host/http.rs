//! Single HTTP/1.1 requests, each on a connection of its own.

use std::io;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use http::header::{HOST, LOCATION, PROXY_AUTHORIZATION};
use http::{HeaderMap, HeaderValue, Method, Request, Response, Uri};
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper_rustls::ConfigBuilderExt;
use hyper_util::rt::TokioIo;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, SignatureScheme};
use tokio_rustls::TlsConnector;
use url::Url;

use super::crypto;
use super::proxy::{Proxies, bare_host, dial_directly};
use super::with_causes;

pub const MAX_REDIRECTS: usize = 10;

pub struct Client {
    proxies: Proxies,
    tls: Arc<ClientConfig>,
}

impl Client {
    /// For pods and the runtime: no proxy, and no check of certificates, which nobody issued to them.
    pub fn local() -> &'static Self {
        static LOCAL: LazyLock<Client> = LazyLock::new(|| Client {
            proxies: Proxies::default(),
            tls: Arc::new(trusting_any_server().with_no_client_auth()),
        });
        &LOCAL
    }

    /// For the wider world: the environment's proxies, and the system's certificate authorities.
    pub fn public() -> Self {
        let tls = crypto::client()
            .with_native_roots()
            .unwrap_or_else(|_| crypto::client().with_root_certificates(rustls::RootCertStore::empty()));
        Self { proxies: Proxies::from_environment(), tls: Arc::new(tls.with_no_client_auth()) }
    }

    /// Sends a request without a body. The reply may be upgraded.
    pub async fn send(&self, method: Method, url: &Url, mut headers: HeaderMap) -> io::Result<Response<Incoming>> {
        let uri: Uri = url[..url::Position::AfterQuery].parse().map_err(io::Error::other)?;
        if !headers.contains_key(HOST) {
            let host = &url[url::Position::BeforeHost..url::Position::AfterPort];
            headers.insert(HOST, HeaderValue::from_str(host).map_err(io::Error::other)?);
        }
        let mut request = Request::new(Empty::<Bytes>::new());
        *request.method_mut() = method;
        *request.headers_mut() = headers;
        *request.uri_mut() = uri.path_and_query().cloned().map(Uri::from).unwrap_or_default();

        if url.scheme() == "https" {
            let name = ServerName::try_from(bare_host(&uri).to_owned()).map_err(io::Error::other)?;
            let tcp = self.proxies.dial(uri).await?.into_inner();
            return exchange(TokioIo::new(TlsConnector::from(self.tls.clone()).connect(name, tcp).await?), request)
                .await;
        }
        let Some(proxy) = self.proxies.for_target(&uri) else {
            return exchange(dial_directly(uri).await?, request).await;
        };
        request.headers_mut().extend(proxy.basic_auth().map(|credentials| (PROXY_AUTHORIZATION, credentials.clone())));
        *request.uri_mut() = uri;
        exchange(dial_directly(proxy.uri().clone()).await?, request).await
    }

    /// A GET that follows redirects on the same host. One to another host is returned as the reply.
    pub async fn get(&self, url: &Url, headers: &HeaderMap) -> io::Result<Response<Incoming>> {
        let mut url = url.clone();
        for _ in 0..MAX_REDIRECTS {
            let reply = self.send(Method::GET, &url, headers.clone()).await?;
            match redirect(&url, &reply) {
                Some(next) if next.host() == url.host() => url = next,
                _ => return Ok(reply),
            }
        }
        Err(io::Error::other(format!("stopped after {MAX_REDIRECTS} redirects")))
    }
}

pub fn trusting_any_server() -> rustls::ConfigBuilder<ClientConfig, rustls::client::WantsClientCert> {
    crypto::client().dangerous().with_custom_certificate_verifier(Arc::new(AnyServer))
}

pub fn redirect(from: &Url, reply: &Response<Incoming>) -> Option<Url> {
    let location = reply.headers().get(LOCATION).filter(|_| reply.status().is_redirection())?;
    from.join(location.to_str().ok()?).ok()
}

/// The first `limit` bytes of a body.
pub async fn read_start(mut body: Incoming, limit: usize) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    while start.len() < limit
        && let Some(frame) = body.frame().await
    {
        start.extend(frame.map_err(flatten)?.into_data().unwrap_or_default());
    }
    start.truncate(limit);
    Ok(start)
}

async fn exchange<T>(stream: T, request: Request<Empty<Bytes>>) -> io::Result<Response<Incoming>>
where
    T: hyper::rt::Read + hyper::rt::Write + Unpin + Send + 'static,
{
    let handshake = hyper::client::conn::http1::Builder::new().title_case_headers(true).handshake(stream).await;
    let (mut sender, connection) = handshake.map_err(flatten)?;
    tokio::spawn(connection.with_upgrades());
    sender.send_request(request).await.map_err(flatten)
}

fn flatten(error: hyper::Error) -> io::Error {
    io::Error::other(with_causes(&error))
}

#[derive(Debug)]
struct AnyServer;

impl ServerCertVerifier for AnyServer {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.verify_tls12_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        crypto::provider().signature_verification_algorithms.supported_schemes()
    }
}
