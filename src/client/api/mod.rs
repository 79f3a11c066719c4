//! Requests to the API server, in JSON, each with a deadline, and sent again when the server names a time for that.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT, CONTENT_TYPE, USER_AGENT};
use http::{Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use jiff::Timestamp;
use keelet_config::{Config, VERSION};
use keelet_host::with_causes;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};
use tracing::debug;

use super::connection::Connection;
use super::contact::Contact;
use super::credentials::Joining;
use super::offline::OfflineCache;
use super::reply::{Receipt, Reply};
use super::restores::Restores;
use super::{credentials, metrics, retry_after};
use crate::flow_control::RateLimiter;

pub(super) const JSON: &str = "application/json";
const MERGE: &str = "application/strategic-merge-patch+json";
/// The API server gives a request 60 s, of which each webhook may take 30. Pings find a dead connection sooner.
const TIMEOUT: Duration = Duration::from_secs(70);
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(10);
/// How often a request is sent again on `Retry-After` before its caller learns of the refusal.
const RETRIES: u32 = 10;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("{message}")]
    Refused { code: StatusCode, message: String },
    #[error("the API server is unreachable: {0}")]
    Unreachable(String),
    #[error("the API server's reply is malformed: {0}")]
    Malformed(String),
    #[error("there is no API server to ask, because keelet runs without --kubeconfig")]
    Standalone,
}

impl Error {
    pub fn is(&self, wanted: StatusCode) -> bool {
        matches!(self, Self::Refused { code, .. } if *code == wanted)
    }

    /// Whether the same request may well succeed later.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Refused { code, .. } => code.is_server_error() || *code == StatusCode::TOO_MANY_REQUESTS,
            other => matches!(other, Self::Unreachable(_)),
        }
    }

    /// From a `Status` object, or whatever a load balancer sent in its place.
    pub(super) fn from_status(fallback: StatusCode, body: &[u8]) -> Self {
        let status: Value = serde_json::from_slice(body).unwrap_or_default();
        let code = status["code"].as_u64().and_then(|code| StatusCode::from_u16(code.try_into().ok()?).ok());
        let message =
            status["message"].as_str().map_or_else(|| format!("the API server answered {fallback}"), Into::into);
        Self::Refused { code: code.unwrap_or(fallback), message }
    }

    pub(super) fn unreachable(cause: &(dyn std::error::Error + 'static)) -> Self {
        Self::Unreachable(with_causes(cause))
    }
}

/// How one attempt at a request failed.
struct Failure {
    error: Error,
    retry_after: Option<Duration>,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, retry_after: None }
    }
}

/// In standalone mode, every request fails with [`Error::Standalone`].
#[derive(Clone)]
pub struct ApiClient {
    connection: Option<Arc<Connection>>,
    throttle: Arc<RateLimiter>,
    /// For each attempt at a request.
    timeout: Duration,
    pub restores: Restores,
    /// Set under `--offline-start`.
    pub cache: Option<Arc<OfflineCache>>,
}

impl ApiClient {
    /// With the credentials that a kubeconfig holds or leads to.
    pub async fn new(kubeconfig: Option<&Path>, throttle: RateLimiter) -> Result<Self, keelet_config::Error> {
        let connection = kubeconfig.map(|path| credentials::connect(Joining::by(path))).transpose()?;
        Ok(Self::over(connection, throttle))
    }

    /// As the node, which may request and renew its own certificate.
    pub fn of_node(config: &Config) -> Result<Self, keelet_config::Error> {
        let throttle = RateLimiter::new(config.kubelet.kube_api_qps, config.kubelet.kube_api_burst);
        Ok(Self::over(Joining::of_node(config).map(credentials::connect).transpose()?, throttle))
    }

    pub fn standalone() -> Self {
        Self::over(None, RateLimiter::new(0, 0))
    }

    pub(super) fn over(connection: Option<Arc<Connection>>, throttle: RateLimiter) -> Self {
        Self { connection, throttle: Arc::new(throttle), timeout: TIMEOUT, restores: Restores::default(), cache: None }
    }

    pub fn is_standalone(&self) -> bool {
        self.connection.is_none()
    }

    /// The same connections under a rate limit of their own, so that heartbeats never queue behind pods.
    pub fn throttled_by(&self, throttle: RateLimiter) -> Self {
        Self { throttle: Arc::new(throttle), ..self.clone() }
    }

    /// A heartbeat cannot wait long on a connection that may be dead. If the last one was slow, or ran out of time,
    /// the next gets twice as long, so that a slow API server or webhook still lets it through.
    pub fn for_heartbeat(&self, last_took: Duration) -> Self {
        Self { timeout: (2 * last_took).clamp(HEARTBEAT_TIMEOUT, TIMEOUT), ..self.clone() }
    }

    /// For other credentials to the same cluster: shares the offline cache and the news of restores with `other`.
    pub fn beside(self, other: &Self) -> Self {
        Self { cache: other.cache.clone(), restores: other.restores.clone(), ..self }
    }

    pub fn with_cache(self, cache: Option<Arc<OfflineCache>>) -> Self {
        Self { cache, ..self }
    }

    /// `None` in standalone mode.
    pub fn contact(&self) -> Option<&Contact> {
        Some(&self.connection.as_ref()?.contact)
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Error> {
        decode(&self.exchange(Method::GET, path, None, JSON).await?)
    }

    pub(super) async fn list(&self, path: &str) -> Result<Bytes, Error> {
        self.exchange(Method::GET, path, None, JSON).await
    }

    pub async fn create<T: Reply>(&self, path: &str, object: &Value) -> Result<T, Error> {
        T::read(&self.exchange(Method::POST, path, Some(object), T::ACCEPT).await?)
    }

    /// A strategic merge patch.
    pub async fn patch<T: Reply>(&self, path: &str, patch: &Value) -> Result<T, Error> {
        T::read(&self.exchange(Method::PATCH, path, Some(patch), T::ACCEPT).await?)
    }

    /// Deletes at once, and only the object with this UID. One that is already gone is no error.
    pub async fn delete(&self, path: &str, uid: &str) -> Result<(), Error> {
        let options = json!({"gracePeriodSeconds": 0, "preconditions": {"uid": uid}});
        match self.exchange(Method::DELETE, path, Some(&options), Receipt::ACCEPT).await {
            Err(error) if error.is(StatusCode::NOT_FOUND) || error.is(StatusCode::CONFLICT) => Ok(()),
            other => other.map(drop),
        }
    }

    /// Opens a watch. It does not count against the rate limit. A refusal is returned after the wait that it asks for.
    pub(super) async fn stream(&self, path: &str) -> Result<Response<Incoming>, Error> {
        match self.in_time(self.send(Method::GET, path, Bytes::new(), JSON)).await {
            Ok(reply) => Ok(reply),
            Err(Failure { error, retry_after: None }) => Err(error),
            Err(Failure { error, retry_after: Some(wait) }) => {
                sleep(wait).await;
                Err(error)
            }
        }
    }

    async fn exchange(&self, method: Method, path: &str, body: Option<&Value>, accept: &str) -> Result<Bytes, Error> {
        let body = Bytes::from(body.map(Value::to_string).unwrap_or_default());
        let mut retries = 0;
        loop {
            // Boxed, because every task that may make a request would otherwise reserve room for one.
            let failure = match Box::pin(self.attempt(&method, path, body.clone(), accept)).await {
                Ok(reply) => return Ok(reply),
                Err(failure) => failure,
            };
            let Some(wait) = failure.retry_after else { return Err(failure.error) };
            // Also after the last attempt, because the caller may ask again at once.
            sleep(wait).await;
            if retries == RETRIES {
                return Err(failure.error);
            }
            retries += 1;
        }
    }

    async fn attempt(&self, method: &Method, path: &str, body: Bytes, accept: &str) -> Result<Bytes, Failure> {
        let connection = self.connection()?;
        let began = Instant::now();
        self.throttle.pass().await;
        let throttled = began.elapsed();
        let sent = body.len();
        let exchange = async { Ok(read(self.send(method.clone(), path, body, accept).await?).await?) };
        let reply = self.in_time(exchange).await;
        let received = reply.as_ref().map_or(0, Bytes::len);
        metrics::measure_exchange(connection.host(), method, [throttled, began.elapsed()], [sent, received]);
        reply
    }

    async fn in_time<T>(&self, attempt: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        let connection = self.connection()?;
        Box::pin(timeout(self.timeout, attempt)).await.unwrap_or_else(|_| {
            connection.reconnect();
            Err(connection.contact.note_silence(self.timeout).into())
        })
    }

    fn connection(&self) -> Result<&Connection, Error> {
        self.connection.as_deref().ok_or(Error::Standalone)
    }

    async fn send(&self, method: Method, path: &str, body: Bytes, accept: &str) -> Result<Response<Incoming>, Failure> {
        let connection = self.connection()?;
        // The API server takes the text before the slash as the field manager, which stays upstream's.
        let request = Request::builder().method(&method).header(USER_AGENT, format!("kubelet/{VERSION}"));
        let format = if method == Method::PATCH { MERGE } else { JSON };
        let request = request.uri(connection.url(path)).header(ACCEPT, accept).header(CONTENT_TYPE, format);
        let request = request.body(Full::new(body)).map_err(|error| Error::unreachable(&error))?;
        let reply = connection.send(request).await;
        metrics::count_request(connection.host(), &method, reply.as_ref().ok().map(Response::status));
        let reply = reply.map_err(|error| connection.contact.note_failure(with_causes(&*error)))?;
        let code = reply.status();
        let retry_after = retry_after::of_reply(code, reply.headers(), Timestamp::now());
        connection.contact.note_answer(retry_after.is_some());
        if code.is_success() {
            return Ok(reply);
        }
        if let Some(wait) = retry_after {
            debug!(%method, path, %code, ?wait, "the API server asks to wait");
            metrics::count_retry(connection.host(), &method, code);
        }
        Err(Failure { error: Error::from_status(code, &read(reply).await.unwrap_or_default()), retry_after })
    }
}

async fn read(reply: Response<Incoming>) -> Result<Bytes, Error> {
    Ok(reply.collect().await.map_err(|error| Error::unreachable(&error))?.to_bytes())
}

pub(super) fn decode<'a, T: serde::Deserialize<'a>>(json: &'a [u8]) -> Result<T, Error> {
    serde_json::from_slice(json).map_err(|error| Error::Malformed(error.to_string()))
}

#[cfg(test)]
mod tests;
