//! Polls `staticPodURL` for a Pod or a PodList. Anything but a good answer leaves its pods as they are.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderName, StatusCode};
use keelet_config::Config;
use keelet_model::{Pod, PodSource, document};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tracing::warn;
use url::Url;

use super::manifest::{self, ManifestError, ManifestOrigin, StaticPodConfig};
use super::update::Update;
use crate::problems::Problem;
use crate::transport::http_client::{Client, MAX_REDIRECTS, read_prefix, redirect};

const TIMEOUT: Duration = Duration::from_secs(10);

/// Why the URL has given no manifests.
#[derive(Debug, thiserror::Error)]
enum FetchError {
    #[error(transparent)]
    InvalidUrl(#[from] url::ParseError),
    #[error(transparent)]
    InvalidUri(#[from] http::uri::InvalidUri),
    #[error(transparent)]
    Request(#[from] std::io::Error),
    #[error("no answer within {TIMEOUT:?}")]
    Timeout,
    #[error("the server answered {0}")]
    Status(StatusCode),
    #[error("stopped after {MAX_REDIRECTS} redirects")]
    TooManyRedirects,
}

/// Why the body of a response is not a usable Pod or PodList.
#[derive(Debug, thiserror::Error)]
enum BodyError {
    #[error(transparent)]
    Manifest(#[from] ManifestError),
    #[error("items: {0}")]
    Items(serde_json::Error),
    #[error("it describes the pod {0} twice")]
    Duplicate(String),
}

/// Sends the URL's pods whenever its response changes.
pub async fn run(config: Arc<Config>, updates: mpsc::Sender<Update>) {
    let client = Client::public();
    let warn_of = |problem: &str| {
        _ = Problem::StaticPodUnusable.report("staticPodURL", format!("cannot use staticPodURL: {problem}"))
    };
    let mut last = None;
    loop {
        let fetched = timeout(TIMEOUT, fetch(&client, &config)).await.unwrap_or(Err(FetchError::Timeout));
        // An error is remembered as its message, so that the same message is not logged at every poll.
        let response = fetched.map_err(|error| error.to_string());
        if last.as_ref() != Some(&response) {
            match response.as_ref().map(|body| pods_in(body, &config)) {
                Ok(Ok(pods)) => {
                    Problem::StaticPodUnusable.clear("staticPodURL");
                    drop(updates.send(Update::All { source: PodSource::Http, pods, unreadable: BTreeSet::new() }).await)
                }
                Ok(Err(error)) => warn_of(&error.to_string()),
                Err(message) => warn_of(message),
            }
            last = Some(response);
        }
        sleep(config.kubelet.http_check_frequency.0).await;
    }
}

async fn fetch(client: &Client, config: &Config) -> Result<Vec<u8>, FetchError> {
    let configured = Url::parse(&config.kubelet.static_pod_url)?;
    let mut url = configured.as_str().parse::<http::Uri>()?;
    let given = config
        .kubelet
        .static_pod_url_header
        .iter()
        .flat_map(|(name, values)| values.iter().map(move |value| (name, value)));
    let mut headers: HeaderMap =
        given.filter_map(|(name, value)| Some((name.parse::<HeaderName>().ok()?, value.parse().ok()?))).collect();
    if let Some(credentials) = basic_auth_header(&configured) {
        headers.entry(http::header::AUTHORIZATION).or_insert(credentials);
    }
    for _ in 0..MAX_REDIRECTS {
        let response = client.get(&url, &headers).await?;
        match redirect(&url, &response) {
            // The headers may hold credentials, which are not for another host.
            Some(location) => {
                url = location;
                headers = HeaderMap::new();
            }
            None if response.status() != StatusCode::OK => return Err(FetchError::Status(response.status())),
            None => {
                return Ok(read_prefix(response.into_body(), document::MAX_BYTES + 1).await?);
            }
        }
    }
    Err(FetchError::TooManyRedirects)
}

/// Returns the `Authorization` header for the user and the password in a URL, if it has any.
fn basic_auth_header(url: &Url) -> Option<http::HeaderValue> {
    let credentials = format!("{}:{}", url.username(), url.password().unwrap_or_default());
    let decoded: Vec<u8> = percent_encoding::percent_decode_str(&credentials).collect();
    format!("Basic {}", data_encoding::BASE64.encode(&decoded)).parse().ok().filter(|_| credentials != ":")
}

fn pods_in(body: &[u8], config: &Config) -> Result<Vec<Arc<Pod>>, BodyError> {
    let read = document::Document::parse_with_nulls(body).map_err(ManifestError::from)?;
    read.warnings.iter().for_each(|warning| warn!("staticPodURL: {warning}"));
    let mut json = read.fields;
    let manifests = if json["kind"] == "PodList" {
        let items = serde_json::from_value::<Option<Vec<Value>>>(json["items"].take()).map_err(BodyError::Items)?;
        let typed = |item| {
            let mut pod = json!({"apiVersion": "v1", "kind": "Pod"});
            document::merge(&mut pod, item);
            pod
        };
        items.into_iter().flatten().map(typed).collect()
    } else {
        vec![json]
    };
    let node = StaticPodConfig::of(config);
    let origin = ManifestOrigin { source: PodSource::Http, location: &config.kubelet.static_pod_url, node: &node };
    let mut pods: Vec<Arc<Pod>> = Vec::new();
    for json in manifests {
        let (pod, unknown) = manifest::to_pod(json, &origin)?;
        if pods.iter().any(|other| other.full_name() == pod.full_name() || other.meta.uid == pod.meta.uid) {
            return Err(BodyError::Duplicate(pod.to_string()));
        }
        unknown.iter().for_each(|one| warn!(%pod, "staticPodURL: {one}"));
        pods.push(Arc::new(pod));
    }
    Ok(pods)
}
