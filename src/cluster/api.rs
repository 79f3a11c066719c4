//! Requests to the API server, in JSON, each with a deadline.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT, CONTENT_TYPE, USER_AGENT};
use http::{Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};

use super::connection::Connection;
use super::contact::Contact;
use super::credentials::{self, Joining};
use super::metrics;
use super::offline::Cache;
use super::pacing::Throttle;
use super::reply::{Receipt, Reply};
use crate::config::{self, Config, VERSION};
use crate::host::with_causes;

pub(super) const JSON: &str = "application/json";
const MERGE: &str = "application/strategic-merge-patch+json";
const TIMEOUT: Duration = Duration::from_secs(10);
const LIST_TIMEOUT: Duration = Duration::from_secs(60);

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

/// In standalone mode, every request fails with [`Error::Standalone`].
#[derive(Clone)]
pub struct Api {
    connection: Option<Arc<Connection>>,
    throttle: Arc<Throttle>,
    /// Set under `--offline-start`.
    pub cache: Option<Arc<Cache>>,
}

impl Api {
    /// With the credentials that a kubeconfig holds or leads to.
    pub async fn new(kubeconfig: Option<&Path>, throttle: Throttle) -> Result<Self, config::Error> {
        let connection = kubeconfig.map(|path| credentials::connect(Joining::by(path))).transpose()?;
        Ok(Self::over(connection, throttle))
    }

    /// As the node, which may request and renew its own certificate.
    pub fn of_node(config: &Config) -> Result<Self, config::Error> {
        let throttle = Throttle::new(config.kubelet.kube_api_qps, config.kubelet.kube_api_burst);
        Ok(Self::over(Joining::of_node(config).map(credentials::connect).transpose()?, throttle))
    }

    pub fn standalone() -> Self {
        Self::over(None, Throttle::new(0, 0))
    }

    pub(super) fn over(connection: Option<Arc<Connection>>, throttle: Throttle) -> Self {
        Self { connection, throttle: Arc::new(throttle), cache: None }
    }

    pub fn is_standalone(&self) -> bool {
        self.connection.is_none()
    }

    /// The same connections under a rate limit of their own, so that heartbeats never queue behind pods.
    pub fn throttled_by(&self, throttle: Throttle) -> Self {
        Self { throttle: Arc::new(throttle), ..self.clone() }
    }

    pub fn with_cache(self, cache: Option<Arc<Cache>>) -> Self {
        Self { cache, ..self }
    }

    /// `None` in standalone mode.
    pub fn contact(&self) -> Option<&Contact> {
        Some(&self.connection.as_ref()?.contact)
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Error> {
        decode(&self.exchange(Method::GET, path, None, JSON, TIMEOUT).await?)
    }

    pub(super) async fn list(&self, path: &str) -> Result<Bytes, Error> {
        self.exchange(Method::GET, path, None, JSON, LIST_TIMEOUT).await
    }

    pub async fn create<T: Reply>(&self, path: &str, object: &Value) -> Result<T, Error> {
        T::read(&self.exchange(Method::POST, path, Some(object), T::ACCEPT, TIMEOUT).await?)
    }

    /// A strategic merge patch.
    pub async fn patch<T: Reply>(&self, path: &str, patch: &Value) -> Result<T, Error> {
        T::read(&self.exchange(Method::PATCH, path, Some(patch), T::ACCEPT, TIMEOUT).await?)
    }

    /// Deletes at once, and only the object with this UID. One that is already gone is no error.
    pub async fn delete(&self, path: &str, uid: &str) -> Result<(), Error> {
        let options = json!({"gracePeriodSeconds": 0, "preconditions": {"uid": uid}});
        match self.exchange(Method::DELETE, path, Some(&options), Receipt::ACCEPT, TIMEOUT).await {
            Err(error) if error.is(StatusCode::NOT_FOUND) || error.is(StatusCode::CONFLICT) => Ok(()),
            other => other.map(drop),
        }
    }

    /// Opens a watch. It does not count against the rate limit.
    pub(super) async fn stream(&self, path: &str) -> Result<Response<Incoming>, Error> {
        let contact = &self.connection()?.contact;
        let opened = timeout(TIMEOUT, self.send(Method::GET, path, String::new(), JSON)).await;
        opened.unwrap_or_else(|_| Err(contact.note_silence(TIMEOUT)))
    }

    async fn exchange(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
        accept: &str,
        limit: Duration,
    ) -> Result<Bytes, Error> {
        let (connection, began) = (self.connection()?, Instant::now());
        self.throttle.pass().await;
        let (throttled, body) = (began.elapsed(), body.map(Value::to_string).unwrap_or_default());
        let sent = body.len();
        let exchange = async { read(self.send(method.clone(), path, body, accept).await?).await };
        let reply = Box::pin(timeout(limit, exchange)).await;
        let reply = reply.unwrap_or_else(|_| Err(connection.contact.note_silence(limit)));
        let received = reply.as_ref().map_or(0, Bytes::len);
        metrics::measure_exchange(connection.host(), &method, [throttled, began.elapsed()], [sent, received]);
        reply
    }

    fn connection(&self) -> Result<&Connection, Error> {
        self.connection.as_deref().ok_or(Error::Standalone)
    }

    async fn send(&self, method: Method, path: &str, body: String, accept: &str) -> Result<Response<Incoming>, Error> {
        let connection = self.connection()?;
        // The API server takes the text before the slash as the field manager, which stays upstream's.
        let request = Request::builder().method(&method).header(USER_AGENT, format!("kubelet/{VERSION}"));
        let format = if method == Method::PATCH { MERGE } else { JSON };
        let request = request.uri(connection.url(path)).header(ACCEPT, accept).header(CONTENT_TYPE, format);
        let request = request.body(Full::new(body.into())).map_err(|error| Error::unreachable(&error))?;
        let reply = connection.send(request).await;
        metrics::count_request(connection.host(), &method, reply.as_ref().ok().map(Response::status));
        let reply = reply.map_err(|error| connection.contact.note_failure(with_causes(&*error)))?;
        connection.contact.note_answer();
        match reply.status() {
            code if code.is_success() => Ok(reply),
            code => Err(Error::from_status(code, &read(reply).await?)),
        }
    }
}

async fn read(reply: Response<Incoming>) -> Result<Bytes, Error> {
    Ok(reply.collect().await.map_err(|error| Error::unreachable(&error))?.to_bytes())
}

pub(super) fn decode<'a, T: serde::Deserialize<'a>>(json: &'a [u8]) -> Result<T, Error> {
    serde_json::from_slice(json).map_err(|error| Error::Malformed(error.to_string()))
}
