//! OpenTelemetry traces, as a collector gets them.

use std::sync::{Arc, Mutex};

use prost::Message;

use crate::harness::grpc::{self, contains, field};
use crate::harness::*;

#[derive(Message)]
struct Second {
    #[prost(bytes = "vec", repeated, tag = "2")]
    all: Vec<Vec<u8>>,
}

#[derive(Clone, Message)]
struct Span {
    #[prost(bytes = "vec", tag = "1")]
    trace: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    id: Vec<u8>,
    #[prost(bytes = "vec", tag = "4")]
    parent: Vec<u8>,
    #[prost(string, tag = "5")]
    name: String,
    #[prost(bytes = "vec", repeated, tag = "9")]
    attributes: Vec<Vec<u8>>,
}

#[test]
fn a_pods_start_is_one_trace_from_its_sync_down_to_the_runtimes_call() {
    let ns = Space::alone();
    let spans = Arc::new(Mutex::new(Vec::new()));
    let received = spans.clone();
    let _collector = grpc::serve("/run/otlp.sock", move |path, request| {
        assert_eq!(path, "/opentelemetry.proto.collector.trace.v1.TraceService/Export");
        let second = |bytes: Vec<u8>| Second::decode(&bytes[..]).unwrap().all;
        let all = grpc::first_fields(request).into_iter().flat_map(second).flat_map(second);
        received.lock().unwrap().extend(all.map(|bytes| Span::decode(&bytes[..]).unwrap()));
        grpc::once(Vec::new())
    });
    agent::restart("tracing: {endpoint: 'unix:///run/otlp.sock', samplingRatePerMillion: 1000000}", "");
    let uid = ns.run("p", "")["metadata"]["uid"].take();
    let find = |what: &str, is_wanted: &dyn Fn(&Span) -> bool| {
        wait_for(what, || spans.lock().unwrap().iter().find(|span| is_wanted(span)).cloned())
    };
    let call = find("the call", &|span| span.name == "runtime.v1.RuntimeService/RunPodSandbox");
    let operation = find("its operation", &|span| span.id == call.parent);
    let sync = find("its sync", &|span| span.id == operation.parent);
    assert_eq!((&operation.name[..], &sync.name[..], sync.parent.len()), ("createPodSandbox", "syncPod", 0));
    assert_eq!(call.trace, sync.trace);
    assert!(contains(&sync.attributes.concat(), &[field(1, "k8s.pod.uid"), field(2, field(1, text(&uid)))].concat()));
}
