//! Reads and watches a driver's CSIDriver object, which tells the node how to call that driver.

use http::StatusCode;
use k8s_openapi::api::storage::v1 as storage_v1;
use keelet_model::{CsiDriverSpec, Pod};
use serde::Deserialize;

use super::error::CsiError;
use crate::client::reflector::Reflector;
use crate::client::{ApiClient, resource_path};
use crate::volume::api_objects;
use crate::volume::error::Error;

#[derive(Deserialize)]
struct CsiDriver {
    spec: CsiDriverSpec,
}

/// Reads the CSIDriver, and checks that it allows this kind of volume. Without one, only persistent volumes are
/// allowed.
pub async fn read(api: &ApiClient, pod: &Pod, name: &str, is_inline: bool) -> Result<CsiDriverSpec, Error> {
    let path = resource_path::object::<storage_v1::CSIDriver>(name);
    let driver = match api_objects::get_for_pod::<CsiDriver>(api, pod, &path).await {
        Ok(object) => object.spec,
        Err(error) if error.is(StatusCode::NOT_FOUND) => {
            CsiDriverSpec { volume_lifecycle_modes: vec!["Persistent".into()], ..CsiDriverSpec::default() }
        }
        Err(error) => return Err(Error::Api(format!("read CSIDriver {name}"), error)),
    };
    let mode = if is_inline { "Ephemeral" } else { "Persistent" };
    match driver.volume_lifecycle_modes.iter().any(|listed| listed == mode) {
        true => Ok(driver),
        false => Err(CsiError::LifecycleMode { driver: name.into(), mode }.into()),
    }
}

/// A watch on one CSIDriver.
pub struct CsiDriverWatch(Reflector<CsiDriver>);

impl CsiDriverWatch {
    pub fn new(api: ApiClient, name: &str) -> Self {
        let collection = resource_path::collection::<storage_v1::CSIDriver>();
        Self(Reflector::new(api, &collection, &format!("metadata.name={name}")))
    }

    /// Returns the spec as it is, and then after each change. It is `None` while there is no such object.
    pub async fn next(&mut self) -> Option<CsiDriverSpec> {
        self.0.next().await.into_only_object().map(|object| object.spec)
    }
}
