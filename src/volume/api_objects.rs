//! Reads the claims, PersistentVolumes and other objects that volumes refer to.

use http::StatusCode;
use k8s_openapi::api::core::v1 as core_v1;
use keelet_model::Pod;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use crate::client;
use crate::client::{ApiClient, authorizer_lag, resource_path};

pub fn claim_path(pod: &Pod, name: &str) -> String {
    resource_path::namespaced_object::<core_v1::PersistentVolumeClaim>(&pod.meta.namespace, name)
}

pub fn volume_path(name: &str) -> String {
    resource_path::object::<core_v1::PersistentVolume>(name)
}

/// Reads an object, and tries again for a while after a 403, because the node authorizer may not yet know of a new pod.
pub async fn get<T: DeserializeOwned>(api: &ApiClient, path: &str) -> Result<T, client::Error> {
    authorizer_lag::retry(&[StatusCode::FORBIDDEN], || api.get(path)).await
}

/// Like [`get`], but keeps a copy for the pod in the offline cache, which serves while the API server is away.
pub async fn get_for_pod<T: DeserializeOwned>(api: &ApiClient, pod: &Pod, path: &str) -> Result<T, client::Error> {
    let json: Box<RawValue> = api.with_offline_fallback(&pod.meta.uid, path, get(api, path)).await?;
    serde_json::from_str(json.get()).map_err(|error| client::Error::Malformed(error.to_string()))
}
