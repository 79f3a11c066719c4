//! Follows a driver's reports on the health of its devices.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use futures::future::OptionFuture;
use tokio::time::{Instant, sleep, sleep_until};
use tonic::{Code, Status};
use tracing::debug;

use super::state::{HealthReport, HealthReports};
use super::wire::health::dra_resource_health_client::DraResourceHealthClient;
use super::wire::health::{DeviceHealth, HealthStatus, NodeWatchResourcesRequest};
use crate::plugins::grpc;

const RETRY_DELAY: Duration = Duration::from_secs(5);
/// A report holds this long, unless the driver says otherwise.
const DEFAULT_LIFETIME: Duration = Duration::from_secs(30);
/// The API server refuses a status with a longer message.
const MAX_MESSAGE_BYTES: usize = 1024;

/// Passes the reports that hold to `publish`, at each change. Returns if the driver makes none.
pub async fn follow(endpoint: &Path, with_messages: bool, publish: impl Fn(HealthReports)) {
    loop {
        let outcome = follow_stream(endpoint, with_messages, &publish).await;
        publish(HealthReports::new());
        match outcome {
            Err(status) if status.code() == Code::Unimplemented => return,
            outcome => debug!(socket = %endpoint.display(), ?outcome, "a DRA driver's health reports have ended"),
        }
        sleep(RETRY_DELAY).await;
    }
}

async fn follow_stream(endpoint: &Path, with_messages: bool, publish: &impl Fn(HealthReports)) -> Result<(), Status> {
    let mut client = DraResourceHealthClient::new(grpc::channel(endpoint)?);
    let mut stream = client.node_watch_resources(NodeWatchResourcesRequest {}).await?.into_inner();
    let mut reports: BTreeMap<(String, String), (HealthReport, Instant)> = BTreeMap::new();
    loop {
        let first_expiry = reports.values().map(|(_, expiry)| *expiry).min();
        tokio::select! {
            message = stream.message() => {
                let Some(message) = message? else { return Ok(()) };
                reports.extend(message.devices.into_iter().map(|device| read(device, with_messages)));
            }
            Some(()) = OptionFuture::from(first_expiry.map(sleep_until)) => {}
        }
        reports.retain(|_, (_, expiry)| *expiry > Instant::now());
        publish(reports.iter().map(|(device, (report, _))| (device.clone(), report.clone())).collect());
    }
}

fn read(mut reported: DeviceHealth, with_messages: bool) -> ((String, String), (HealthReport, Instant)) {
    let health = match reported.health() {
        HealthStatus::Healthy => "Healthy",
        HealthStatus::Unhealthy => "Unhealthy",
        HealthStatus::Unknown => "Unknown",
    };
    let lifetime = match reported.health_check_timeout_seconds {
        ..=0 => DEFAULT_LIFETIME,
        seconds => keelet_model::seconds(seconds),
    };
    reported.message.truncate(reported.message.floor_char_boundary(MAX_MESSAGE_BYTES));
    let message = Some(reported.message).filter(|message| with_messages && !message.is_empty());
    let device = reported.device.unwrap_or_default();
    ((device.pool_name, device.device_name), (HealthReport { health, message }, Instant::now() + lifetime))
}
