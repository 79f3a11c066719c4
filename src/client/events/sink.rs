//! Writes events to the API server, one at a time and with retries.

use http::StatusCode;
use k8s_openapi::api::core::v1;
use serde_json::json;
use tokio::sync::mpsc;
use tokio::time::Instant;
use tracing::debug;

use super::correlator::{Correlator, Series};
use super::event::Event;
use crate::client::{ApiClient, Error, PartialObjectMetadata, resource_path};
use crate::flow_control::BackOff;

/// An event is dropped after this many 500s, as from a broken webhook, so that it does not block those behind it.
const MAX_INTERNAL_ERRORS: u32 = 5;

/// Correlates and sends the queued events in order.
pub async fn run(api: ApiClient, node_name: String, mut events: mpsc::Receiver<Event>) {
    let mut correlator = Correlator::default();
    while let Some(event) = events.recv().await {
        let Some((event, series)) = correlator.correlate(event, Instant::now()) else { continue };
        send_with_retries(&api, &node_name, &event, &series).await;
    }
}

/// Returns once the event is stored, or the API server has refused it for good.
pub async fn send_with_retries(api: &ApiClient, node_name: &str, event: &Event, series: &Series) {
    let mut back_off = BackOff::for_api();
    let mut internal_errors = 0;
    loop {
        let outcome = send(api, node_name, event, series).await;
        if outcome.as_ref().is_err_and(|error| error.is(StatusCode::INTERNAL_SERVER_ERROR)) {
            internal_errors += 1;
        }
        match outcome {
            Err(error) if error.is_transient() && internal_errors < MAX_INTERNAL_ERRORS => back_off.wait().await,
            Err(error) => break debug!(%error, event.reason, "the API server refused an event"),
            Ok(_) => break,
        }
    }
}

/// Patches the count of a repeated event. Creates the event if it is new or has expired.
async fn send(
    api: &ApiClient,
    node_name: &str,
    event: &Event,
    series: &Series,
) -> Result<PartialObjectMetadata, Error> {
    let namespace = Some(event.involved_object.namespace.as_str()).filter(|name| !name.is_empty()).unwrap_or("default");
    let collection = resource_path::namespaced_collection::<v1::Event>(namespace);
    let stem = &event.involved_object.name[..event.involved_object.name.floor_char_boundary(235)];
    let name = format!("{}.{:x}", stem.trim_end_matches(['-', '.']), series.first.as_nanosecond());
    let mut body =
        json!({"count": series.count, "message": event.message, "lastTimestamp": format!("{:.0}", event.time)});
    if series.count > 1 {
        match api.patch(&format!("{collection}/{name}"), &body).await {
            Err(error) if error.is(StatusCode::NOT_FOUND) => {}
            other => return other,
        }
    }
    let rest = json!({
        "metadata": {"name": name},
        "involvedObject": event.involved_object,
        "type": event.event_type,
        "reason": event.reason,
        "firstTimestamp": format!("{:.0}", series.first),
        "source": {"component": event.component, "host": node_name},
        "reportingComponent": event.component,
        "reportingInstance": node_name,
    });
    keelet_model::document::merge(&mut body, rest);
    api.create(&collection, &body).await
}
