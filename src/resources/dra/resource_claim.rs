//! Reads a ResourceClaim from the API server, and checks that a pod may use it.

use k8s_openapi::api::resource::v1 as api;
use keelet_model::{NeededClaim, Pod};
use serde_json::Value;

use super::checkpoint::{ClaimInfo, DriverState};
use super::error::Error;
use crate::client::{ApiClient, resource_path};

/// Returns the claim with its drivers, and as yet without users and devices.
pub async fn fetch(api: &ApiClient, pod: &Pod, needed: &NeededClaim<'_>) -> Result<ClaimInfo, Error> {
    let name = needed.name.to_owned();
    let path = resource_path::namespaced_object::<api::ResourceClaim>(&pod.meta.namespace, &name);
    let claim: Value = api.get(&path).await.map_err(|cause| Error::Unreadable { claim: name.clone(), cause })?;
    let list = |pointer| claim.pointer(pointer).and_then(Value::as_array).into_iter().flatten();
    let is_pod = |reference: &&Value| reference["uid"] == pod.meta.uid;
    if needed.must_be_owned
        && !list("/metadata/ownerReferences").filter(is_pod).any(|owner| owner["controller"] == true)
    {
        return Err(Error::NotOwned(name));
    }
    if list("/status/reservedFor").find(is_pod).is_none() || claim["status"]["allocation"].is_null() {
        return Err(Error::NotReserved(name));
    }
    let drivers = list("/status/allocation/devices/results").filter_map(|result| result["driver"].as_str());
    Ok(ClaimInfo {
        uid: claim["metadata"]["uid"].as_str().unwrap_or_default().into(),
        name,
        namespace: pod.meta.namespace.clone(),
        pod_uids: Default::default(),
        drivers: drivers.map(|driver| (driver.into(), DriverState::default())).collect(),
        is_prepared: false,
    })
}
