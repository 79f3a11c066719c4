//! Follows a driver's limit of volumes on this node, which can change, as when network cards share the disks' slots.

use std::sync::Arc;

use futures::future::OptionFuture;
use k8s_openapi::api::storage::v1 as storage_v1;
use keelet_config::Feature;
use keelet_model::{CsiDriverSpec, CsiVolumeSource, seconds};
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::sleep;

use super::driver_object::CsiDriverWatch;
use super::drivers::CsiDrivers;
use super::names::attachment_name;
use super::node_info::NodeInfoManager;
use super::proto;
use crate::client::{ApiClient, resource_path};
use crate::problems::Problem;
use crate::volume::error::Error;
use crate::volume::plugins::host::VolumeHost;

/// Publishes the limit again at each `nodeAllocatableUpdatePeriodSeconds`, and after an attachment has run into it.
pub async fn follow(api: ApiClient, driver: String, drivers: Arc<CsiDrivers>, node_info: Arc<Mutex<NodeInfoManager>>) {
    let mut object = CsiDriverWatch::new(api, &driver);
    let mut exhausted = drivers.exhausted.subscribe();
    let mut period = 0;
    let problem = Problem::DriverNotPublished.about(&driver);
    loop {
        tokio::select! {
            spec = object.next() => {
                period = spec.map_or(0, |spec| spec.node_allocatable_update_period_seconds);
                continue;
            }
            Some(()) = OptionFuture::from((period > 0).then(|| sleep(seconds(period)))) => {}
            Ok(()) = exhausted.changed(), if period > 0 => {}
        }
        let failure = publish(&driver, &drivers, &node_info).await.err();
        problem.set(failure.map(|error| format!("cannot update its limit of volumes: {error}")));
    }
}

async fn publish(driver: &str, drivers: &CsiDrivers, node_info: &Mutex<NodeInfoManager>) -> Result<(), Error> {
    let node = drivers.client(driver).await?.node_get_info(proto::NodeGetInfoRequest {}).await?;
    node_info.lock().await.set(driver, Some(&node)).await
}

/// Whether the driver has refused to attach the volume with `RESOURCE_EXHAUSTED`. If so, its limit is published again.
pub async fn is_exhausted(host: &VolumeHost, source: &CsiVolumeSource, driver: &CsiDriverSpec) -> bool {
    if driver.node_allocatable_update_period_seconds == 0
        || !host.config.is_enabled(Feature::MutableCSINodeAllocatableCount)
    {
        return false;
    }
    let path = resource_path::object::<storage_v1::VolumeAttachment>(&attachment_name(source, &host.config.node_name));
    let status = host.api.get::<Value>(&path).await.unwrap_or_default()["status"].take();
    let is_exhausted =
        status["attached"] != true && status["attachError"]["errorCode"] == i32::from(tonic::Code::ResourceExhausted);
    if is_exhausted {
        host.csi_drivers.exhausted.send_replace(());
    }
    is_exhausted
}
