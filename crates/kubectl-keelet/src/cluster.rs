//! The API server, and the nodes behind it.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures::{Stream, StreamExt, stream};
use http::header::CONTENT_TYPE;
use http::{Method, Request, StatusCode};
use kube_client::config::{KubeConfigOptions, Kubeconfig};
use kube_client::core::WatchEvent;
use kube_client::{Client, Config};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::{sleep, timeout};
use url::form_urlencoded::Serializer;

use crate::arguments::Connection;

/// No command has more requests under way, beside one watch.
const MAX_CONCURRENT_REQUESTS: usize = 16;
const PAGE_SIZE: &str = "500";
const API_TIMEOUT: Duration = Duration::from_secs(70);
const NODE_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_ATTEMPTS: u32 = 5;

pub struct Cluster {
    client: Client,
    /// The namespace of `-n`, if that was given.
    pub namespace: Option<String>,
}

/// The API server's or a node's answer to a request that it does not fulfil.
#[derive(Debug)]
pub struct Refusal {
    code: u16,
    message: String,
}

/// A whole collection.
pub struct List<T> {
    pub items: Vec<T>,
    pub resource_version: String,
}

impl Cluster {
    pub async fn connect(connection: &Connection) -> Result<Self> {
        let Connection { kubeconfig, context, cluster, user, impersonate, namespace } = connection;
        let options = KubeConfigOptions { context: context.clone(), cluster: cluster.clone(), user: user.clone() };
        let mut config = match read_kubeconfig(kubeconfig.as_ref())? {
            Some(kubeconfig) => {
                Config::from_custom_kubeconfig(kubeconfig, &options).await.context("cannot use the kubeconfig")?
            }
            None => Config::incluster()
                .map_err(|_| anyhow!("there is no kubeconfig; set KUBECONFIG, or give --kubeconfig"))?,
        };
        config.auth_info.impersonate = impersonate.clone().or(config.auth_info.impersonate);
        // Its retries would hide why a node cannot be reached.
        config.default_retry = false;
        Ok(Self { client: config.try_into().context("cannot use the kubeconfig")?, namespace: namespace.clone() })
    }

    /// The namespace of `-n`, or else of the context.
    pub fn namespace_or_default(&self) -> &str {
        self.namespace.as_deref().unwrap_or(self.client.default_namespace())
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        parse(&self.get_text(path).await?)
    }

    pub async fn get_text(&self, path: &str) -> Result<String> {
        self.send_with_retries(Method::GET, path, None).await
    }

    /// Reads a collection in pages. `filters` are parameters such as `labelSelector`.
    pub async fn list<T: DeserializeOwned>(&self, path: &str, filters: &[(&str, &str)]) -> Result<List<T>> {
        #[derive(Deserialize)]
        struct Page<T> {
            metadata: ListMeta,
            items: Vec<T>,
        }
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        struct ListMeta {
            resource_version: String,
            r#continue: String,
        }

        let mut items = Vec::new();
        let mut next = String::new();
        loop {
            let paging = [("limit", PAGE_SIZE), ("continue", &next)];
            let page: Page<T> = self.get(&with_query(path, &[filters, &paging].concat())).await?;
            items.extend(page.items);
            next = page.metadata.r#continue;
            if next.is_empty() {
                return Ok(List { items, resource_version: page.metadata.resource_version });
            }
        }
    }

    pub async fn watch<T: DeserializeOwned + Clone>(
        &self,
        path: &str,
        resource_version: &str,
    ) -> Result<impl Stream<Item = kube_client::Result<WatchEvent<T>>> + use<T>> {
        let query = [("watch", "true"), ("resourceVersion", resource_version), ("timeoutSeconds", "280")];
        let events = self.client.request_events(Request::get(with_query(path, &query)).body(Vec::new())?).await;
        events.map_err(explained)
    }

    /// A creation is sent only once, because a second might make a second object.
    pub async fn create<T: DeserializeOwned>(&self, path: &str, object: &Value) -> Result<T> {
        parse(&self.send(Method::POST, path, Some(object), API_TIMEOUT).await?)
    }

    /// Sends a JSON merge patch.
    pub async fn patch<T: DeserializeOwned>(&self, path: &str, patch: &Value) -> Result<T> {
        parse(&self.send_with_retries(Method::PATCH, path, Some(patch)).await?)
    }

    pub async fn delete(&self, path: &str) -> Result<()> {
        if_found(self.send_with_retries(Method::DELETE, path, None).await).map(drop)
    }

    /// Asks a node's keelet for one of the routes under `/keelet/`.
    pub async fn ask_node(&self, node: &str, route: &str) -> Result<String> {
        let path = format!("/api/v1/nodes/{node}/proxy/keelet/{route}");
        self.send(Method::GET, &path, None, NODE_TIMEOUT).await.map_err(|error| match error.downcast_ref() {
            Some(Refusal { code: 404, message }) if message == "404 page not found" => {
                anyhow!("its agent does not serve kubectl keelet; it is the kubelet, or an older keelet")
            }
            Some(Refusal { code: 403, .. }) => anyhow!("{error}; kubectl-keelet-rbac.yaml has the roles for this"),
            _ => error,
        })
    }

    /// Tries again while the API server is busy or out of reach.
    async fn send_with_retries(&self, method: Method, path: &str, body: Option<&Value>) -> Result<String> {
        let mut attempts = 1;
        loop {
            let outcome = self.send(method.clone(), path, body, API_TIMEOUT).await;
            let is_transient = outcome.as_ref().is_err_and(|error| match error.downcast_ref() {
                Some(Refusal { code, .. }) => *code == StatusCode::TOO_MANY_REQUESTS || *code >= 500,
                None => matches!(
                    error.downcast_ref(),
                    Some(kube_client::Error::HyperError(_) | kube_client::Error::Service(_))
                ),
            });
            if !is_transient || attempts == MAX_ATTEMPTS {
                return outcome;
            }
            sleep(Duration::from_millis(125) * 2u32.pow(attempts)).await;
            attempts += 1;
        }
    }

    async fn send(&self, method: Method, path: &str, body: Option<&Value>, limit: Duration) -> Result<String> {
        let format = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        let body = body.map(serde_json::to_vec).transpose()?.unwrap_or_default();
        let request = Request::builder().method(method).uri(path).header(CONTENT_TYPE, format).body(body)?;
        let answer = timeout(limit, self.client.request_text(request)).await;
        answer.map_err(|_| anyhow!("no answer within {limit:?}"))?.map_err(explained)
    }
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(&self.message)
    }
}

impl std::error::Error for Refusal {}

/// Does `work` for each item, for a bounded number at once. The results keep the items' order.
pub async fn for_each<T, R>(items: impl IntoIterator<Item = T>, work: impl AsyncFn(T) -> R) -> Vec<R> {
    let work = &work;
    let numbered =
        stream::iter(items.into_iter().enumerate()).map(|(index, item)| async move { (index, work(item).await) });
    let mut results: Vec<_> = numbered.buffer_unordered(MAX_CONCURRENT_REQUESTS).collect().await;
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

/// Turns the answer that there is no such thing into `None`.
pub fn if_found<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if matches!(error.downcast_ref(), Some(Refusal { code: 404, .. })) => Ok(None),
        other => other.map(Some),
    }
}

pub fn parse<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_str(json).context("the answer cannot be read")
}

fn with_query(path: &str, parameters: &[(&str, &str)]) -> String {
    format!("{path}?{}", Serializer::new(String::new()).extend_pairs(parameters).finish())
}

fn explained(error: kube_client::Error) -> anyhow::Error {
    match error {
        kube_client::Error::Api(status) => Refusal { code: status.code, message: status.message }.into(),
        other => anyhow::Error::new(other).context("cannot reach the API server"),
    }
}

/// As kubectl does, this merges the files of `KUBECONFIG` and skips those that do not exist.
fn read_kubeconfig(given: Option<&PathBuf>) -> Result<Option<Kubeconfig>> {
    let mut paths: Vec<PathBuf> = match std::env::var_os("KUBECONFIG").filter(|paths| !paths.is_empty()) {
        Some(paths) => std::env::split_paths(&paths).collect(),
        None => std::env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect(),
    };
    paths.retain(|path| path.exists());
    let mut merged: Option<Kubeconfig> = None;
    for path in given.map_or(paths, |path| vec![path.clone()]) {
        let next = Kubeconfig::read_from(&path).map_err(|error| anyhow!("cannot use {}: {error}", path.display()))?;
        merged = Some(merged.unwrap_or_default().merge(next)?);
    }
    Ok(merged)
}
