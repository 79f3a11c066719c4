//! Sends requests to the API server. Each has a timeout, and is retried when the server sends `Retry-After`.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use flate2::write::GzDecoder;
use http::header::{ACCEPT, ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_TYPE, USER_AGENT};
use http::{Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use jiff::Timestamp;
use keelet_config::Release;
use keelet_host::with_causes;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};
use tracing::debug;

use super::connection::Connection;
use super::etcd_restore::RestoreNotifier;
use super::offline::OfflineCache;
use super::reachability::Reachability;
use super::response::{FromResponse, JSON, PartialObjectMetadata, decode};
use super::status::Status;
use super::{Error, metrics, protobuf, retry_after};
use crate::flow_control::RateLimiter;

const STRATEGIC_MERGE_PATCH: &str = "application/strategic-merge-patch+json";
/// The API server gives a request 60 s, of which each webhook may take 30. HTTP/2 pings find a dead connection sooner.
const TIMEOUT: Duration = Duration::from_secs(70);
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(10);
/// How often a request is retried on `Retry-After` before its caller gets the error.
const MAX_RETRIES: u32 = 10;
/// A list compresses very well, so it is uncompressed in small pieces.
const COMPRESSED_PIECE: usize = 2 << 10;

/// Takes a response's body, piece by piece.
pub(super) type BodySink<'a> = dyn FnMut(&[u8]) -> Result<(), Error> + Send + 'a;

/// How one attempt at a request failed.
struct AttemptError {
    error: Error,
    retry_after: Option<Duration>,
}

impl From<Error> for AttemptError {
    fn from(error: Error) -> Self {
        Self { error, retry_after: None }
    }
}

/// A client of the API server. Its clones share their connections and their rate limit.
///
/// In standalone mode, every request fails with [`Error::Standalone`].
#[derive(Clone)]
pub struct ApiClient {
    connection: Option<Arc<Connection>>,
    rate_limiter: Arc<RateLimiter>,
    /// The timeout of each attempt at a request.
    timeout: Duration,
    /// The release that the `User-Agent` names.
    pub(super) release: Release,
    pub restores: RestoreNotifier,
    /// This is set only under `--offline-start`.
    pub cache: Option<Arc<OfflineCache>>,
}

impl ApiClient {
    /// A client without an API server.
    pub fn standalone() -> Self {
        Self::from_connection(None, RateLimiter::new(0, 0))
    }

    pub(super) fn from_connection(connection: Option<Arc<Connection>>, rate_limiter: RateLimiter) -> Self {
        Self {
            connection,
            rate_limiter: Arc::new(rate_limiter),
            timeout: TIMEOUT,
            release: Release::OLDEST,
            restores: RestoreNotifier::default(),
            cache: None,
        }
    }

    pub fn is_standalone(&self) -> bool {
        self.connection.is_none()
    }

    /// A client that shares the connections but has its own rate limit, so that heartbeats never queue behind pods.
    pub fn with_rate_limiter(&self, rate_limiter: RateLimiter) -> Self {
        Self { rate_limiter: Arc::new(rate_limiter), ..self.clone() }
    }

    /// A client with a shorter timeout, because a heartbeat cannot wait long on a connection that may be dead. The
    /// timeout is twice the last heartbeat's duration, so that a slow API server or webhook still lets it through.
    pub fn for_heartbeat(&self, last_duration: Duration) -> Self {
        Self { timeout: (2 * last_duration).clamp(HEARTBEAT_TIMEOUT, TIMEOUT), ..self.clone() }
    }

    /// Shares the offline cache and the notifications of etcd restores with `other`, a client of the same cluster that
    /// has different credentials.
    pub fn sharing_state_with(self, other: &Self) -> Self {
        Self { cache: other.cache.clone(), restores: other.restores.clone(), ..self }
    }

    /// Whether both clients send their requests to the same address. A standalone client has none.
    pub fn has_server_of(&self, other: &Self) -> bool {
        let connections = self.connection.as_ref().zip(other.connection.as_ref());
        connections.is_some_and(|(own, theirs)| own.url("") == theirs.url(""))
    }

    pub fn with_cache(self, cache: Option<Arc<OfflineCache>>) -> Self {
        Self { cache, ..self }
    }

    /// Tells whether the API server is reachable. Returns `None` in standalone mode.
    pub fn reachability(&self) -> Option<&Reachability> {
        Some(&self.connection.as_ref()?.reachability)
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Error> {
        decode(&self.request(Method::GET, path, None, JSON).await?)
    }

    /// Returns the body undecoded, because the reflector may decode it twice: for its journal and for its caller.
    pub(super) async fn list_json(&self, path: &str) -> Result<Vec<u8>, Error> {
        self.request(Method::GET, path, None, JSON).await
    }

    /// Hands the body on as it arrives, because a list can be many times larger than what is kept of it.
    pub(super) async fn list_protobuf(&self, path: &str, sink: &mut BodySink<'_>) -> Result<(), Error> {
        self.request_into(Method::GET, path, None, protobuf::MEDIA_TYPE, sink).await
    }

    pub async fn create<T: FromResponse>(&self, path: &str, object: &Value) -> Result<T, Error> {
        T::read(&self.request(Method::POST, path, Some(object), T::ACCEPT).await?)
    }

    /// Sends a strategic merge patch.
    pub async fn patch<T: FromResponse>(&self, path: &str, patch: &Value) -> Result<T, Error> {
        T::read(&self.request(Method::PATCH, path, Some(patch), T::ACCEPT).await?)
    }

    /// Deletes at once, and only the object with this UID. One that is already gone is no error.
    pub async fn delete(&self, path: &str, uid: &str) -> Result<(), Error> {
        let options = json!({"gracePeriodSeconds": 0, "preconditions": {"uid": uid}});
        match self.request(Method::DELETE, path, Some(&options), PartialObjectMetadata::ACCEPT).await {
            Err(error) if error.is(StatusCode::NOT_FOUND) || error.is(StatusCode::CONFLICT) => Ok(()),
            other => other.map(drop),
        }
    }

    /// Deletes all objects that the path's selector matches.
    pub async fn delete_collection(&self, path: &str) -> Result<(), Error> {
        self.request(Method::DELETE, path, None, JSON).await.map(drop)
    }

    /// Opens a watch, which does not count against the rate limit. An error with `Retry-After` is returned only after
    /// that wait.
    pub(super) async fn open_watch(&self, path: &str, accept: &str) -> Result<Response<Incoming>, Error> {
        match self.with_timeout(self.send(Method::GET, path, Bytes::new(), accept)).await {
            Ok(reply) => Ok(reply),
            Err(AttemptError { error, retry_after: None }) => Err(error),
            Err(AttemptError { error, retry_after: Some(wait) }) => {
                sleep(wait).await;
                Err(error)
            }
        }
    }

    async fn request(&self, method: Method, path: &str, body: Option<&Value>, accept: &str) -> Result<Vec<u8>, Error> {
        let mut reply = Vec::new();
        let mut sink = |bytes: &[u8]| {
            reply.extend_from_slice(bytes);
            Ok(())
        };
        self.request_into(method, path, body, accept, &mut sink).await?;
        Ok(reply)
    }

    /// Only a refusal is retried, so `sink` never gets two bodies.
    async fn request_into(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
        accept: &str,
        sink: &mut BodySink<'_>,
    ) -> Result<(), Error> {
        let body = Bytes::from(body.map(Value::to_string).unwrap_or_default());
        let mut retries = 0;
        loop {
            // The attempt is boxed, or every task that may make a request would reserve room for one.
            let failure = match Box::pin(self.attempt(&method, path, body.clone(), accept, sink)).await {
                Ok(()) => return Ok(()),
                Err(failure) => failure,
            };
            let Some(wait) = failure.retry_after else { return Err(failure.error) };
            // The wait also follows the last attempt, because the caller may retry at once.
            sleep(wait).await;
            if retries == MAX_RETRIES {
                return Err(failure.error);
            }
            retries += 1;
        }
    }

    async fn attempt(
        &self,
        method: &Method,
        path: &str,
        body: Bytes,
        accept: &str,
        sink: &mut BodySink<'_>,
    ) -> Result<(), AttemptError> {
        let connection = self.connection()?;
        let started = Instant::now();
        self.rate_limiter.wait().await;
        let throttled = started.elapsed();
        let sent = body.len();
        let request = async { Ok(read_body(self.send(method.clone(), path, body, accept).await?, sink).await?) };
        let reply = self.with_timeout(request).await;
        let received = *reply.as_ref().unwrap_or(&0);
        let observation = metrics::Observation { throttled, total: started.elapsed(), sent, received };
        metrics::observe_request(connection.host(), method, observation);
        reply.map(drop)
    }

    /// A timeout may mean that the connection is dead, so it makes later requests use a new one.
    async fn with_timeout<T>(&self, attempt: impl Future<Output = Result<T, AttemptError>>) -> Result<T, AttemptError> {
        let connection = self.connection()?;
        Box::pin(timeout(self.timeout, attempt)).await.unwrap_or_else(|_| {
            connection.reconnect();
            Err(connection.reachability.record_timeout(self.timeout).into())
        })
    }

    fn connection(&self) -> Result<&Connection, Error> {
        self.connection.as_deref().ok_or(Error::Standalone)
    }

    async fn send(
        &self,
        method: Method,
        path: &str,
        body: Bytes,
        accept: &str,
    ) -> Result<Response<Incoming>, AttemptError> {
        let connection = self.connection()?;
        // The API server takes the text before the slash as the field manager, which stays upstream's.
        let request = Request::builder()
            .method(&method)
            .header(USER_AGENT, format!("kubelet/{}", self.release.kubelet_version()));
        let format = if method == Method::PATCH { STRATEGIC_MERGE_PATCH } else { JSON };
        let request = request.uri(connection.url(path)).header(ACCEPT, accept).header(CONTENT_TYPE, format);
        // The API server compresses only large bodies. It is not asked to for a watch, whose events must not wait.
        let request = if path.contains("&watch=true") { request } else { request.header(ACCEPT_ENCODING, "gzip") };
        let request = request.body(Full::new(body)).map_err(|error| Error::unreachable(&error))?;
        let reply = connection.send(request).await;
        metrics::count_request(connection.host(), &method, reply.as_ref().ok().map(Response::status));
        let reply = reply.map_err(|error| connection.reachability.record_failure(with_causes(&*error)))?;
        let code = reply.status();
        let retry_after = retry_after::from_headers(code, reply.headers(), Timestamp::now());
        connection.reachability.record_response(retry_after.is_some());
        if code.is_success() {
            return Ok(reply);
        }
        if let Some(wait) = retry_after {
            debug!(%method, path, %code, ?wait, "the API server asks to wait");
            metrics::count_retry(connection.host(), &method, code);
        }
        let status = reply.collect().await.map(|body| Status::read(&body.to_bytes())).unwrap_or_default();
        Err(AttemptError { error: status.into_error(code), retry_after })
    }
}

/// Returns the length of the body, uncompressed.
async fn read_body(mut reply: Response<Incoming>, sink: &mut BodySink<'_>) -> Result<usize, Error> {
    let is_compressed = reply.headers().get(CONTENT_ENCODING).is_some_and(|encoding| encoding == "gzip");
    let mut gzip = is_compressed.then(|| Box::new(GzDecoder::new(Vec::new())));
    let malformed = |error: std::io::Error| Error::Malformed(error.to_string());
    let mut length = 0;
    let mut deliver = |bytes: &[u8]| {
        length += bytes.len();
        sink(bytes)
    };
    while let Some(frame) = reply.frame().await {
        let data = frame.map_err(|error| Error::unreachable(&error))?.into_data().unwrap_or_default();
        let Some(gzip) = &mut gzip else {
            deliver(&data)?;
            continue;
        };
        for piece in data.chunks(COMPRESSED_PIECE) {
            gzip.write_all(piece).map_err(malformed)?;
            deliver(gzip.get_ref())?;
            gzip.get_mut().clear();
        }
    }
    if let Some(gzip) = gzip {
        deliver(&gzip.finish().map_err(malformed)?)?;
    }
    Ok(length)
}

#[cfg(test)]
mod tests;
