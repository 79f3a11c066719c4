//! `--proxy-config kubeadm`: the configuration that kubeadm keeps in the cluster, and our copy of it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use keelet_config::Config;
use keelet_config::proxy::ProxyConfig;
use keelet_host::{blocking, files};
use keelet_model::document;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tracing::warn;

use super::feeds::explain;
use crate::client::ApiClient;

const ORIGIN: &str = "the ConfigMap kube-system/kube-proxy";
const KEY: &str = "config.conf";
const FORMAT_VERSION: u32 = 1;

#[derive(Deserialize, Serialize)]
struct Copy {
    version: u32,
    text: String,
}

/// From the ConfigMap or, if that cannot be read or used, from the copy of the last one that could.
pub async fn load(config: &Config, api: &ApiClient) -> Result<ProxyConfig, String> {
    let path = config.paths.own().join("proxy-config.json");
    let saved = blocking({
        let path = path.clone();
        move || read_copy(&path)
    });
    let saved = saved.await;
    let fetched = fetch(api).await;
    match fetched.and_then(|text| Ok((interpret(&text, config)?, text))) {
        Ok((proxy, text)) => {
            if saved.as_ref() != Some(&text) {
                blocking(move || save_copy(path, text)).await;
            }
            Ok(proxy)
        }
        Err(problem) => {
            let problem = format!("{ORIGIN}: {problem}");
            let proxy = saved.and_then(|text| interpret(&text, config).ok()).ok_or(&problem)?;
            warn!(problem, copy = %path.display(), "the proxier runs on the saved copy of its configuration");
            Ok(proxy)
        }
    }
}

/// From the ConfigMap, and without keeping a copy.
pub async fn peek(config: &Config, api: &ApiClient) -> Result<ProxyConfig, String> {
    fetch(api).await.and_then(|text| interpret(&text, config)).map_err(|problem| format!("{ORIGIN}: {problem}"))
}

async fn fetch(api: &ApiClient) -> Result<String, String> {
    #[derive(Deserialize)]
    struct ConfigMap {
        #[serde(default)]
        data: BTreeMap<String, String>,
    }

    let found = api.get::<ConfigMap>("/api/v1/namespaces/kube-system/configmaps/kube-proxy").await;
    found.map_err(|error| explain(&error))?.data.remove(KEY).ok_or_else(|| format!("it has no key {KEY}"))
}

fn interpret(text: &str, config: &Config) -> Result<ProxyConfig, String> {
    let read = document::Document::parse(text.as_bytes()).and_then(|mut file| {
        // That kubeconfig exists only inside kube-proxy's pod.
        document::merge(&mut file.fields, json!({"clientConnection": {"kubeconfig": null}}));
        ProxyConfig::of_document(file, &config.proxy_overlay)
    });
    let (proxy, warnings) = read.map_err(|error| format!("{KEY}: {error}"))?;
    warnings.iter().for_each(|warning| warn!("{ORIGIN}: {warning}"));
    Ok(proxy)
}

fn read_copy(path: &Path) -> Option<String> {
    let copy: Copy = serde_json::from_slice(&document::read_bytes(path).ok()?).ok()?;
    (copy.version == FORMAT_VERSION).then_some(copy.text)
}

fn save_copy(path: PathBuf, text: String) {
    let content = json!(Copy { version: FORMAT_VERSION, text }).to_string();
    let saved = files::make_dirs(&path.with_file_name(""), 0o700)
        .and_then(|()| files::write_durably(&path, content.as_bytes(), 0o600));
    if let Err(error) = saved {
        warn!(%error, "cannot keep a copy of the proxier's configuration");
    }
}
