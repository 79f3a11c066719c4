//! The fields of Services and EndpointSlices that the proxier reads, in the shape of the API server's JSON.

use jiff::Timestamp;
use serde::Deserialize;

use super::objects::{Hints, NamespacedName, ServicePort, TrafficPolicy};

/// Declares structs whose fields may all be missing. A string before a field is its JSON key, where that is not the
/// field's name in camel case.
macro_rules! wire {
    ($($name:ident { $($($key:literal)? $field:ident: $type:ty,)* })*) => {$(
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        pub struct $name {
            $($(#[serde(rename = $key)])? pub $field: $type,)*
        }
    )*};
}

wire! {
    Metadata {
        namespace: String,
        name: String,
        creation_timestamp: Option<Timestamp>,
        labels: Labels,
        annotations: Annotations,
    }
    Labels {
        "kubernetes.io/service-name" service: Option<String>,
        "endpointslice.kubernetes.io/managed-by" managed_by: String,
    }
    Annotations {
        "endpoints.kubernetes.io/last-change-trigger-time" last_change_trigger_time: String,
    }

    Service {
        metadata: Metadata,
        spec: Spec,
        status: Status,
    }
    Spec {
        r#type: String,
        "clusterIP" cluster_ip: String,
        "clusterIPs" cluster_ips: Vec<String>,
        "externalIPs" external_ips: Vec<String>,
        load_balancer_source_ranges: Vec<String>,
        ports: Box<[ServicePort]>,
        internal_traffic_policy: TrafficPolicy,
        external_traffic_policy: TrafficPolicy,
        session_affinity: String,
        session_affinity_config: SessionAffinityConfig,
        health_check_node_port: u16,
        publish_not_ready_addresses: bool,
    }
    SessionAffinityConfig {
        "clientIP" client_ip: ClientIp,
    }
    ClientIp {
        timeout_seconds: Option<u32>,
    }
    Status {
        load_balancer: LoadBalancerStatus,
    }
    LoadBalancerStatus {
        ingress: Vec<Ingress>,
    }
    Ingress {
        ip: String,
        ip_mode: String,
    }

    EndpointSlice {
        metadata: Metadata,
        address_type: String,
        ports: Option<Vec<ServicePort>>,
        endpoints: Option<Vec<Endpoint>>,
    }
    Endpoint {
        addresses: Vec<String>,
        conditions: Conditions,
        node_name: Option<Box<str>>,
        target_ref: TargetRef,
        hints: Option<Box<Hints>>,
    }
    Conditions {
        ready: Option<bool>,
        serving: Option<bool>,
        terminating: Option<bool>,
    }
    TargetRef {
        uid: Option<Box<str>>,
    }
}

impl Metadata {
    pub fn name(&self) -> NamespacedName {
        NamespacedName::new(&self.namespace, &self.name)
    }
}
