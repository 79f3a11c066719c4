//! An API server in memory, whose every reply a unit test writes. It has no sockets, so it works on a paused clock.

use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tower::BoxError;

use super::credentials::CertificateFiles;
use super::{ApiClient, credentials};
use crate::flow_control::RateLimiter;

/// The test's end of the fake, where requests arrive in order.
pub struct Server(mpsc::UnboundedReceiver<Call>);

/// A request that awaits its reply. Dropping it closes its connection.
pub struct Call {
    pub method: String,
    /// The path includes the query.
    pub path: String,
    pub body: Value,
    wire: DuplexStream,
}

/// Returns a client, and the server that gets all of its requests.
pub fn start() -> (ApiClient, Server) {
    let kubeconfig = json!({
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [{"name": "c", "cluster": {"server": "http://fake.invalid"}}],
        "users": [{"name": "u", "user": {"token": "t"}}],
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, kubeconfig.to_string()).unwrap();
    let connection = credentials::connect(CertificateFiles::from_kubeconfig(file.path())).unwrap();
    let (sender, calls) = mpsc::unbounded_channel();
    connection.fake.set(sender).unwrap();
    (ApiClient::from_connection(Some(connection), RateLimiter::new(0, 0)), Server(calls))
}

pub(super) async fn send(
    calls: &mpsc::UnboundedSender<Call>,
    request: Request<Full<Bytes>>,
) -> Result<Response<Incoming>, BoxError> {
    let method = request.method().to_string();
    let path = request.uri().path_and_query().unwrap().to_string();
    let body = serde_json::from_slice(&request.body().clone().collect().await?.to_bytes()).unwrap_or_default();
    let (near, mut wire) = tokio::io::duplex(1 << 16);
    let (mut client, connection) = hyper::client::conn::http1::handshake(TokioIo::new(near)).await?;
    tokio::spawn(connection);
    let reply = client.send_request(request);
    // The client refuses a reply that comes before its request has left.
    wire.read_u8().await?;
    calls.send(Call { method, path, body, wire }).map_err(|_| "the server has gone")?;
    Ok(reply.await?)
}

impl Server {
    pub async fn next(&mut self) -> Call {
        self.within(Duration::from_hours(1)).await.expect("no request came")
    }

    /// The next request, or `None` if none comes in time.
    pub async fn within(&mut self, time: Duration) -> Option<Call> {
        timeout(time, self.0.recv()).await.ok().flatten()
    }
}

impl Call {
    pub async fn reply(self, code: u16, body: Value) {
        self.begin(code, "").await.line(body).await;
    }

    /// Replies with a `Retry-After` of this many seconds.
    pub async fn reply_busy(self, code: u16, retry_after: u32) {
        self.begin(code, &format!("Retry-After: {retry_after}\r\n")).await;
    }

    /// Sends the status line and the headers. The body ends when the call is dropped.
    pub async fn begin(mut self, code: u16, headers: &str) -> Self {
        self.write(format!("HTTP/1.1 {code} X\r\n{headers}\r\n").as_bytes()).await;
        self
    }

    pub async fn line(&mut self, json: Value) {
        self.write(format!("{json}\n").as_bytes()).await;
    }

    pub async fn write(&mut self, bytes: &[u8]) {
        self.wire.write_all(bytes).await.unwrap();
    }
}
