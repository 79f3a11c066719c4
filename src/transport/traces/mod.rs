//! OpenTelemetry traces of pod syncs and CRI calls. Without the setting `tracing`, a span is an empty `Option`.

mod exporter;

use std::sync::OnceLock;

use futures::future::BoxFuture;
use jiff::Timestamp;
use keelet_config::Config;
use keelet_model::Pod;
use tokio::sync::mpsc;
use tonic::Request;
use tonic::transport::Endpoint;

use self::exporter::wire::span::SpanKind;
use self::exporter::wire::status::StatusCode;
use self::exporter::{attribute, wire};
use super::http_client::dialer::dial_directly;
use crate::supervisor;

static TRACER: OnceLock<Tracer> = OnceLock::new();

tokio::task_local! {
    static CURRENT: SpanContext;
}

struct Tracer {
    samples_per_million: u32,
    queue: mpsc::Sender<wire::Span>,
}

#[derive(Clone, Copy)]
struct SpanContext {
    trace_id: u128,
    span_id: u64,
    is_sampled: bool,
}

/// Starts the exporter, if the configuration asks for traces.
pub fn start(config: &Config) -> Result<(), tonic::transport::Error> {
    let Some(settings) = &config.kubelet.tracing else { return Ok(()) };
    let endpoint = Endpoint::from_shared(settings.url())?;
    let channel = match settings.url().starts_with("http") {
        true => endpoint.connect_with_connector_lazy(tower::service_fn(dial_directly)),
        false => endpoint.connect_lazy(),
    };
    let (queue, spans) = mpsc::channel(exporter::QUEUE_LENGTH);
    TRACER.get_or_init(|| Tracer { samples_per_million: settings.sampling_rate_per_million, queue });
    supervisor::spawn_vital("trace exporter", exporter::run(channel, config.node_name.clone(), spans));
    Ok(())
}

/// A piece of work, which ends when this is dropped.
pub struct Span(Option<Box<(SpanContext, wire::Span)>>);

impl Span {
    /// Begins a span within the one whose work is running, or else a new trace.
    fn begin(kind: SpanKind, describe: impl FnOnce() -> (String, Vec<wire::KeyValue>)) -> Self {
        let Some(tracer) = TRACER.get() else { return Self(None) };
        let parent = CURRENT.try_with(|parent| *parent).ok();
        let context = SpanContext {
            trace_id: parent.map_or_else(|| fastrand::u128(1..), |parent| parent.trace_id),
            span_id: fastrand::u64(1..),
            is_sampled: parent
                .map_or_else(|| fastrand::u32(..1_000_000) < tracer.samples_per_million, |parent| parent.is_sampled),
        };
        let (name, attributes) = describe();
        let span = wire::Span {
            trace_id: context.trace_id.to_be_bytes().into(),
            span_id: context.span_id.to_be_bytes().into(),
            parent_span_id: parent.map(|parent| parent.span_id.to_be_bytes().into()).unwrap_or_default(),
            name,
            kind: kind.into(),
            start_time_unix_nano: now(),
            attributes,
            ..wire::Span::default()
        };
        Self(Some(Box::new((context, span))))
    }

    pub fn of_pod(name: &'static str, pod: &Pod) -> Self {
        let attributes = [
            ("k8s.pod.uid", &pod.meta.uid),
            ("k8s.pod.name", &pod.meta.name),
            ("k8s.namespace.name", &pod.meta.namespace),
        ];
        Self::begin(SpanKind::Internal, || (name.into(), attributes.map(|(key, value)| attribute(key, value)).into()))
    }

    pub fn of_grpc_call(service: &str, method: &str) -> Self {
        let attributes = [("rpc.system", "grpc"), ("rpc.service", service), ("rpc.method", method)];
        Self::begin(SpanKind::Client, || {
            (format!("{service}/{method}"), attributes.map(|(key, value)| attribute(key, value)).into())
        })
    }

    /// Makes this the parent of the spans that `work` begins, and ends it with `work`.
    pub fn around<'a, T: 'a>(self, work: BoxFuture<'a, T>) -> BoxFuture<'a, T> {
        let Some(context) = self.0.as_ref().map(|span| span.0) else { return work };
        Box::pin(CURRENT.scope(context, async move {
            let _span = self;
            work.await
        }))
    }

    /// Tells the server which span its own belong under, in the header of W3C's Trace Context.
    pub fn propagate<T>(&self, mut request: Request<T>) -> Request<T> {
        if let Some(SpanContext { trace_id, span_id, is_sampled }) = self.0.as_ref().map(|span| span.0)
            && let Ok(header) = format!("00-{trace_id:032x}-{span_id:016x}-{:02x}", u8::from(is_sampled)).parse()
        {
            request.metadata_mut().insert("traceparent", header);
        }
        request
    }

    /// The error's text is left out, as the runtime may quote a container's command with its secrets.
    pub fn mark_failed(&mut self) {
        if let Some(span) = &mut self.0 {
            span.1.status = Some(wire::Status { code: StatusCode::Error.into() });
        }
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        if let Some((tracer, span)) = TRACER.get().zip(self.0.take().filter(|span| span.0.is_sampled)) {
            tracer.queue.try_send(wire::Span { end_time_unix_nano: now(), ..span.1 }).ok();
        }
    }
}

fn now() -> u64 {
    Timestamp::now().as_nanosecond().try_into().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_runtime_is_told_the_trace_the_span_and_whether_they_are_sampled() {
        let context = SpanContext { trace_id: 0xabc, span_id: 0xde, is_sampled: true };
        let request = Span(Some(Box::new((context, wire::Span::default())))).propagate(Request::new(()));
        assert_eq!(
            request.metadata().get("traceparent").unwrap(),
            "00-00000000000000000000000000000abc-00000000000000de-01"
        );
        assert!(Span::of_grpc_call("s", "m").propagate(Request::new(())).metadata().is_empty());
    }
}
