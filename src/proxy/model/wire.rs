//! The fields of Services and EndpointSlices that are read, as the API server spells them.

use jiff::Timestamp;
use serde::Deserialize;

use super::objects::{Hints, Name, Scope, ServicePort};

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
        "endpointslice.kubernetes.io/managed-by" manager: String,
    }
    Annotations {
        "endpoints.kubernetes.io/last-change-trigger-time" triggered: String,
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
        internal_traffic_policy: Scope,
        external_traffic_policy: Scope,
        session_affinity: String,
        session_affinity_config: Affinity,
        health_check_node_port: u16,
        publish_not_ready_addresses: bool,
    }
    Affinity {
        "clientIP" client_ip: ClientIp,
    }
    ClientIp {
        timeout_seconds: Option<u32>,
    }
    Status {
        load_balancer: Balancer,
    }
    Balancer {
        ingress: Vec<Ingress>,
    }
    Ingress {
        ip: String,
        ip_mode: String,
    }

    Slice {
        metadata: Metadata,
        address_type: String,
        ports: Option<Vec<ServicePort>>,
        endpoints: Option<Vec<Endpoint>>,
    }
    Endpoint {
        addresses: Vec<String>,
        conditions: Conditions,
        node_name: Option<Box<str>>,
        target_ref: Target,
        hints: Option<Box<Hints>>,
    }
    Conditions {
        ready: Option<bool>,
        serving: Option<bool>,
        terminating: Option<bool>,
    }
    Target {
        uid: Option<Box<str>>,
    }
}

impl Metadata {
    pub fn name(&self) -> Name {
        Name::new(&self.namespace, &self.name)
    }
}
