//! Sends finished spans to an OpenTelemetry collector, in batches.

use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::sleep;
use tonic::transport::Channel;

use self::wire::trace_service_client::TraceServiceClient;
use crate::problems::Problem;
use crate::transport::grpc_client::call_within;

#[allow(clippy::enum_variant_names, reason = "the names are the protocol's")]
pub mod wire {
    include!(concat!(env!("OUT_DIR"), "/opentelemetry.proto.collector.trace.v1.rs"));
}

/// Spans beyond this many are dropped, so that a collector which is away costs a bounded amount of memory.
pub const QUEUE_LENGTH: usize = 2048;
const BATCH_PERIOD: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(10);

pub fn attribute(key: &str, value: &str) -> wire::KeyValue {
    let value = Some(wire::any_value::Value::StringValue(value.into()));
    wire::KeyValue { key: key.into(), value: Some(wire::AnyValue { value }) }
}

pub async fn run(channel: Channel, node_name: String, mut queue: mpsc::Receiver<wire::Span>) {
    let mut client = TraceServiceClient::new(channel);
    loop {
        let mut spans = Vec::new();
        if queue.recv_many(&mut spans, QUEUE_LENGTH).await == 0 {
            return;
        }
        // The kubelet's name for the service keeps operators' queries working.
        let resource = wire::Resource {
            attributes: vec![attribute("service.name", "kubelet"), attribute("host.name", &node_name)],
        };
        let scope_spans =
            vec![wire::ScopeSpans { scope: Some(wire::InstrumentationScope { name: "keelet".into() }), spans }];
        let request = wire::ExportTraceServiceRequest {
            resource_spans: vec![wire::ResourceSpans { resource: Some(resource), scope_spans }],
        };
        let outcome = call_within(TIMEOUT, request, |request| client.export(request)).await;
        Problem::TracesNotSent.set("", outcome.as_ref().err().map(|status| status.message()));
        sleep(BATCH_PERIOD).await;
    }
}
