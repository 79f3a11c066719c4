//! Polls `staticPodURL` for a Pod or a PodList. Anything but a good answer leaves its pods as they are.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderName, StatusCode};
use keelet_config::Config;
use keelet_model::{Pod, Source, document};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tracing::warn;
use url::Url;

use super::manifest::{NodeRules, Origin};
use super::{Update, manifest};
use crate::transport::http_client::{Client, MAX_REDIRECTS, read_start, redirect};

const TIMEOUT: Duration = Duration::from_secs(10);

pub async fn follow(config: Arc<Config>, updates: mpsc::Sender<Update>) {
    let client = Client::public();
    let mut last = None;
    loop {
        let answer = timeout(TIMEOUT, fetch(&client, &config))
            .await
            .unwrap_or_else(|_| Err(format!("no answer within {TIMEOUT:?}")));
        if last.as_ref() != Some(&answer) {
            match answer.clone().and_then(|body| pods_in(&body, &config)) {
                Ok(pods) => {
                    drop(updates.send(Update::All { source: Source::Http, pods, unreadable: BTreeSet::new() }).await)
                }
                Err(problem) => warn!(problem, "cannot use staticPodURL, so its pods stay as they are"),
            }
            last = Some(answer);
        }
        sleep(config.kubelet.http_check_frequency.0).await;
    }
}

async fn fetch(client: &Client, config: &Config) -> Result<Vec<u8>, String> {
    let written = Url::parse(&config.kubelet.static_pod_url).map_err(|error| error.to_string())?;
    let mut url = written.as_str().parse::<http::Uri>().map_err(|error| error.to_string())?;
    let given = config
        .kubelet
        .static_pod_url_header
        .iter()
        .flat_map(|(name, values)| values.iter().map(move |value| (name, value)));
    let mut headers: HeaderMap =
        given.filter_map(|(name, value)| Some((name.parse::<HeaderName>().ok()?, value.parse().ok()?))).collect();
    if let Some(login) = basic_login(&written) {
        headers.entry(http::header::AUTHORIZATION).or_insert(login);
    }
    for _ in 0..MAX_REDIRECTS {
        let reply = client.get(&url, &headers).await.map_err(|error| error.to_string())?;
        match redirect(&url, &reply) {
            // The headers may hold credentials, which are not for another host.
            Some(elsewhere) => (url, headers) = (elsewhere, HeaderMap::new()),
            None if reply.status() != StatusCode::OK => return Err(format!("the server answered {}", reply.status())),
            None => {
                return read_start(reply.into_body(), document::MAX_BYTES + 1).await.map_err(|error| error.to_string());
            }
        }
    }
    Err(format!("stopped after {MAX_REDIRECTS} redirects"))
}

/// From the user and password in a URL.
fn basic_login(url: &Url) -> Option<http::HeaderValue> {
    let login = format!("{}:{}", url.username(), url.password().unwrap_or_default());
    let decoded: Vec<u8> = percent_encoding::percent_decode_str(&login).collect();
    format!("Basic {}", data_encoding::BASE64.encode(&decoded)).parse().ok().filter(|_| login != ":")
}

fn pods_in(body: &[u8], config: &Config) -> Result<Vec<Arc<Pod>>, String> {
    let read = document::Document::parse_with_nulls(body).map_err(|error| error.to_string())?;
    read.warnings.iter().for_each(|warning| warn!("staticPodURL: {warning}"));
    let mut json = read.fields;
    let manifests = if json["kind"] == "PodList" {
        let items = serde_json::from_value::<Option<Vec<Value>>>(json["items"].take())
            .map_err(|error| format!("items: {error}"))?;
        let typed = |item| {
            let mut pod = json!({"apiVersion": "v1", "kind": "Pod"});
            document::merge(&mut pod, item);
            pod
        };
        items.into_iter().flatten().map(typed).collect()
    } else {
        vec![json]
    };
    let node = NodeRules::of(config);
    let origin = Origin { source: Source::Http, location: &config.kubelet.static_pod_url, node: &node };
    let mut pods: Vec<Arc<Pod>> = Vec::new();
    for json in manifests {
        let (pod, unknown) = manifest::to_pod(json, &origin)?;
        if pods.iter().any(|other| other.full_name() == pod.full_name() || other.meta.uid == pod.meta.uid) {
            return Err(format!("it describes the pod {pod} twice"));
        }
        unknown.iter().for_each(|one| warn!(%pod, "staticPodURL: {one}"));
        pods.push(Arc::new(pod));
    }
    Ok(pods)
}
