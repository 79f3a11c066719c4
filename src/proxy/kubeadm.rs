//! Reads the KubeProxyConfiguration that kubeadm keeps in the cluster, for `--proxy-config kubeadm`. A copy on disk
//! lets the proxier start without it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use k8s_openapi::api::core::v1;
use keelet_config::Config;
use keelet_config::proxy::ProxyConfig;
use keelet_host::{blocking, files};
use keelet_model::document;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tracing::warn;

use super::error::{ApiError, KUBEADM_CONFIG_MAP, KUBEADM_KEY, KubeadmConfigError};
use crate::client::{ApiClient, resource_path};

const FORMAT_VERSION: u32 = 1;

/// The format of `proxy-config.json`.
#[derive(Deserialize, Serialize)]
struct SavedConfig {
    version: u32,
    text: String,
}

/// Reads the ConfigMap. If that cannot be read or used, it falls back to the copy of the last one that could.
pub async fn load(config: &Config, api: &ApiClient) -> Result<ProxyConfig, KubeadmConfigError> {
    let path = config.paths.keelet_state().join("proxy-config.json");
    let saved = blocking({
        let path = path.clone();
        move || read_copy(&path)
    });
    let saved = saved.await;
    let fetched = fetch(api).await;
    match fetched.and_then(|text| Ok((parse(&text, config)?, text))) {
        Ok((proxy, text)) => {
            if saved.as_ref() != Some(&text) {
                blocking(move || save_copy(path, text)).await;
            }
            Ok(proxy)
        }
        Err(error) => {
            let Some(proxy) = saved.and_then(|text| parse(&text, config).ok()) else { return Err(error) };
            warn!(problem = error.to_string(), copy = %path.display(), "the proxier runs on the saved copy of its configuration");
            Ok(proxy)
        }
    }
}

/// Reads the ConfigMap, and neither uses nor saves a copy.
pub async fn load_without_copy(config: &Config, api: &ApiClient) -> Result<ProxyConfig, KubeadmConfigError> {
    parse(&fetch(api).await?, config)
}

async fn fetch(api: &ApiClient) -> Result<String, KubeadmConfigError> {
    #[derive(Deserialize)]
    struct ConfigMap {
        #[serde(default)]
        data: BTreeMap<String, String>,
    }

    let path = resource_path::namespaced_object::<v1::ConfigMap>("kube-system", "kube-proxy");
    let mut found: ConfigMap = api.get(&path).await.map_err(ApiError)?;
    found.data.remove(KUBEADM_KEY).ok_or(KubeadmConfigError::MissingKey)
}

fn parse(text: &str, config: &Config) -> Result<ProxyConfig, KubeadmConfigError> {
    let read = document::Document::parse(text.as_bytes()).and_then(|mut file| {
        // The kubeconfig that the ConfigMap names exists only inside kube-proxy's pod.
        document::merge(&mut file.fields, json!({"clientConnection": {"kubeconfig": null}}));
        ProxyConfig::from_document(file, &config.proxy_overlay)
    });
    let (proxy, warnings) = read?;
    warnings.iter().for_each(|warning| warn!("{KUBEADM_CONFIG_MAP}: {warning}"));
    Ok(proxy)
}

fn read_copy(path: &Path) -> Option<String> {
    let copy: SavedConfig = serde_json::from_slice(&document::read_bytes(path).ok()?).ok()?;
    (copy.version == FORMAT_VERSION).then_some(copy.text)
}

fn save_copy(path: PathBuf, text: String) {
    let content = json!(SavedConfig { version: FORMAT_VERSION, text }).to_string();
    let saved =
        files::make_parent_dirs(&path, 0o700).and_then(|()| files::write_durably(&path, content.as_bytes(), 0o600));
    if let Err(error) = saved {
        warn!(%error, "cannot keep a copy of the proxier's configuration");
    }
}
