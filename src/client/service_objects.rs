//! The fields of Services and EndpointSlices that keelet reads, as the API server sends them in protobuf or in JSON.

use std::collections::BTreeMap;

use jiff::Timestamp;
use keelet_model::Protocol;
use prost::Message;
use serde::de::value::{self, StrDeserializer};
use serde::{Deserialize, Deserializer};

/// Declares structs whose fields may all be missing or null. Each field has its protobuf number and type, and then its
/// JSON key if that is not its name in camel case.
macro_rules! messages {
    ($($name:ident { $($tag:literal ($($kind:tt)*) $($key:literal)? $field:ident: $type:ty,)* })*) => {$(
        #[derive(Message, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        pub struct $name {
            $(
                #[prost($($kind)*, tag = $tag)]
                #[serde(deserialize_with = "null_as_default" $(, rename = $key)?)]
                pub $field: $type,
            )*
        }
    )*};
}

messages! {
    Service {
        1 (message, required) metadata: ObjectMeta,
        2 (message, required) spec: ServiceSpec,
        3 (message, required) status: ServiceStatus,
    }
    ServiceSpec {
        1 (message, repeated) ports: Vec<Port>,
        3 (string) "clusterIP" cluster_ip: String,
        4 (string) r#type: String,
        5 (string, repeated) "externalIPs" external_ips: Vec<String>,
        7 (string) session_affinity: String,
        9 (string, repeated) load_balancer_source_ranges: Vec<String>,
        11 (string) external_traffic_policy: String,
        12 (int32) health_check_node_port: i32,
        13 (bool) publish_not_ready_addresses: bool,
        14 (message, required) session_affinity_config: SessionAffinityConfig,
        18 (string, repeated) "clusterIPs" cluster_ips: Vec<String>,
        22 (string) internal_traffic_policy: String,
    }
    // A ServicePort, or an EndpointPort, which has the same first three fields.
    Port {
        1 (string) name: String,
        2 (string) protocol: String,
        3 (int32) port: i32,
        5 (int32) node_port: i32,
    }
    SessionAffinityConfig {
        1 (message, required) "clientIP" client_ip: ClientIpConfig,
    }
    ClientIpConfig {
        1 (uint32, optional) timeout_seconds: Option<u32>,
    }
    ServiceStatus {
        1 (message, required) load_balancer: LoadBalancerStatus,
    }
    LoadBalancerStatus {
        1 (message, repeated) ingress: Vec<LoadBalancerIngress>,
    }
    LoadBalancerIngress {
        1 (string) ip: String,
        3 (string) ip_mode: String,
    }

    EndpointSlice {
        1 (message, required) metadata: ObjectMeta,
        2 (message, repeated) endpoints: Vec<Endpoint>,
        3 (message, repeated) ports: Vec<Port>,
        4 (string) address_type: String,
    }
    Endpoint {
        1 (string, repeated) addresses: Vec<String>,
        2 (message, required) conditions: EndpointConditions,
        4 (message, required) target_ref: ObjectReference,
        6 (string, optional) node_name: Option<String>,
        8 (message, optional) hints: Option<EndpointHints>,
    }
    EndpointConditions {
        1 (bool, optional) ready: Option<bool>,
        2 (bool, optional) serving: Option<bool>,
        3 (bool, optional) terminating: Option<bool>,
    }
    ObjectReference {
        4 (string) uid: String,
    }
    EndpointHints {
        1 (message, repeated) for_zones: Vec<Hint>,
        2 (message, repeated) for_nodes: Vec<Hint>,
    }
    Hint {
        1 (string) name: String,
    }
}

#[derive(Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ObjectMeta {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "3")]
    pub namespace: String,
    #[prost(message, optional, tag = "8")]
    pub creation_timestamp: Option<Time>,
    #[prost(btree_map = "string, string", tag = "11")]
    pub labels: BTreeMap<String, String>,
    /// The API server does not check that a value is UTF-8, and one that is not must not cost the object its rules.
    #[prost(btree_map = "string, bytes", tag = "12")]
    #[serde(deserialize_with = "values_as_bytes")]
    pub annotations: BTreeMap<String, Vec<u8>>,
}

#[derive(Message, Deserialize)]
#[serde(from = "Timestamp")]
pub struct Time {
    #[prost(int64, tag = "1")]
    pub seconds: i64,
}

impl Port {
    /// Returns `None` for one that Kubernetes does not define.
    pub fn protocol(&self) -> Option<Protocol> {
        Protocol::deserialize(StrDeserializer::<value::Error>::new(&self.protocol)).ok()
    }
}

impl From<Timestamp> for Time {
    fn from(time: Timestamp) -> Self {
        Self { seconds: time.as_second() }
    }
}

fn null_as_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(json: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(json)?.unwrap_or_default())
}

fn values_as_bytes<'de, D: Deserializer<'de>>(json: D) -> Result<BTreeMap<String, Vec<u8>>, D::Error> {
    Ok(BTreeMap::<String, String>::deserialize(json)?.into_iter().map(|(key, value)| (key, value.into())).collect())
}
