//! The numbers of the protobuf fields that keelet reads, held against the API server.

#[allow(dead_code, reason = "only the fields are compared")]
#[path = "../../src/client/service_objects.rs"]
mod service_objects;

use keelet_model::document::drop_nulls;
use keelet_model::schema::json_from_protobuf;
use prost::Message;
use serde::de::DeserializeOwned;

use crate::harness::*;

#[derive(Message)]
struct Envelope {
    #[prost(bytes, tag = "2")]
    raw: Vec<u8>,
}

/// Returns the object in protobuf, once the schema has turned that into the API server's own JSON.
fn converted_alike(kind: &'static str, path: &str) -> Vec<u8> {
    let curl = format!("curl -sf -H 'Accept: application/vnd.kubernetes.protobuf' 127.0.0.1:8001{path}");
    let (object, converted, mut in_json) = wait_for("one version in both encodings", || {
        let object = Envelope::decode(&attempt(&curl, b"").stdout[4..]).unwrap().raw;
        let converted = json_from_protobuf(kind, &object).unwrap();
        let in_json = api::get(path);
        let is_same = converted["metadata"]["resourceVersion"] == in_json["metadata"]["resourceVersion"];
        is_same.then_some((object, converted, in_json))
    });
    in_json = merged(in_json, json!({"apiVersion": null, "kind": null, "metadata": {"managedFields": null}}));
    drop_nulls(&mut in_json);
    assert_eq!(converted, in_json);
    object
}

/// Returns the object as `Debug` prints it, if both encodings give the same.
fn read_both<T: Message + Default + DeserializeOwned + std::fmt::Debug>(kind: &'static str, path: &str) -> String {
    let in_protobuf = T::decode(&converted_alike(kind, path)[..]).unwrap();
    let in_json: T = serde_json::from_value(api::get(path)).unwrap();
    assert_eq!(format!("{in_protobuf:?}"), format!("{in_json:?}"));
    format!("{in_protobuf:?}")
}

#[test]
fn every_field_that_is_read_is_the_same_in_protobuf_and_in_json() {
    let ns = Space::new();
    // The labels keep the proxiers away from these objects.
    let metadata = "{labels: {service.kubernetes.io/service-proxy-name: none}, annotations: {a: b}}";
    let spec = "{type: LoadBalancer, ports: [{name: p, port: 53, protocol: UDP}], externalIPs: [203.0.113.1], \
        loadBalancerSourceRanges: [10.0.0.0/8], externalTrafficPolicy: Local, internalTrafficPolicy: Cluster, \
        publishNotReadyAddresses: true, sessionAffinity: ClientIP, sessionAffinityConfig: {clientIP: {timeoutSeconds: 7}}}";
    ns.create("services", "s", &format!("{{metadata: {metadata}, spec: {spec}}}"));
    ns.patch("services", "s/status", "status: {loadBalancer: {ingress: [{ip: 203.0.113.2, ipMode: Proxy}]}}");
    let endpoint = |conditions: &str| {
        format!(
            "{{addresses: [10.0.0.1], conditions: {{{conditions}}}, nodeName: node, targetRef: {{uid: id}}, \
             hints: {{forZones: [{{name: zone}}], forNodes: [{{name: node}}]}}}}"
        )
    };
    let conditions =
        ["ready: true, serving: false, terminating: false", "ready: false, serving: false, terminating: true"];
    let endpoints = conditions.map(endpoint).join(", ");
    let slices = "discovery.k8s.io/v1/endpointslices";
    let fields = format!("addressType: IPv4, ports: [{{name: p, port: 54, protocol: SCTP}}], endpoints: [{endpoints}]");
    ns.create(slices, "s", &format!("{{metadata: {metadata}, {fields}}}"));

    let service = read_both::<service_objects::Service>("Service", &ns.path("services", "s"));
    let slice = read_both::<service_objects::EndpointSlice>("EndpointSlice", &ns.path(slices, "s"));
    let all = service + &slice.replace("node_port: 0", "");
    for unset in [": \"\"", ": 0", ": false", ": None", ": []", ": {}"] {
        assert!(!all.contains(unset), "a field is not compared, since it is{unset}: {all}");
    }
}

#[test]
fn a_running_pod_and_its_node_are_the_same_in_protobuf_and_in_json() {
    let ns = Space::new();
    ns.run("p", "{ports: [{name: web, containerPort: 80}], resources: {limits: {cpu: 100m, memory: 64Mi}}}");
    converted_alike("Pod", &ns.path("pods", "p"));
    converted_alike("Node", &api::node_path(NODE));
}

/// A scheduling gate keeps the pod off the nodes, which could not run it.
#[test]
fn a_pod_with_every_kind_of_field_is_the_same_in_protobuf_and_in_json() {
    let ns = Space::new();
    api::create(&ns.path("pods", ""), &yaml(include_str!("encodings.yaml")));
    converted_alike("Pod", &ns.path("pods", "p"));
    let debugger = "spec: {ephemeralContainers: [{name: debugger, image: i, stdin: true, targetContainerName: main}]}";
    ns.patch("pods", "p/ephemeralcontainers", debugger);
    converted_alike("Pod", &ns.path("pods", "p"));
}
