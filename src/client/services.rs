//! The environment variables that Services give to containers.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1;
use keelet_model::Protocol;
use serde::Deserialize;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use super::protobuf::{self, FromProtobuf};
use super::reflector::{Change, Reflector};
use super::{ApiClient, Error, resource_path, service_objects};
use crate::supervisor;

#[derive(Deserialize)]
#[serde(from = "service_objects::Service")]
struct Service {
    metadata: Name,
    spec: Spec,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Name {
    namespace: Box<str>,
    name: Box<str>,
}

struct Spec {
    cluster_ip: Option<IpAddr>,
    ports: Box<[Port]>,
}

struct Port {
    name: Box<str>,
    port: u16,
    protocol: Protocol,
}

impl From<service_objects::Service> for Service {
    fn from(service_objects::Service { metadata, spec, .. }: service_objects::Service) -> Self {
        let ports = spec.ports.into_iter().filter_map(|port| {
            Some(Port { protocol: port.protocol()?, port: port.port.try_into().ok()?, name: port.name.into() })
        });
        Self {
            metadata: Name { namespace: metadata.namespace.into(), name: metadata.name.into() },
            spec: Spec { cluster_ip: spec.cluster_ip.parse().ok(), ports: ports.collect() },
        }
    }
}

impl FromProtobuf for Service {
    fn from_protobuf(object: &[u8]) -> Result<Self, Error> {
        protobuf::decode::<service_objects::Service>(object).map(Self::from)
    }
}

/// An informer of the Services that have a cluster IP.
#[derive(Clone)]
pub struct Services {
    /// Holds `None` until the Services have been listed once.
    services: watch::Receiver<Option<BTreeMap<Name, Spec>>>,
    needed: Arc<Notify>,
}

impl Services {
    /// Starts the informer. Its first list waits until a container needs it, or for `delay` at most, so that the
    /// proxier's lists can go first.
    pub fn watch(api: &ApiClient, delay: Duration) -> Self {
        let (sender, services) = watch::channel(None);
        let needed = Arc::new(Notify::new());
        let collection = resource_path::collection::<v1::Service>();
        let mut reflector = Reflector::<Service>::new(api.clone(), &collection, "spec.clusterIP!=None")
            .with_offline_cache()
            .in_protobuf();
        if !api.is_standalone() {
            let needed = needed.clone();
            supervisor::spawn_vital("Service informer", async move {
                timeout(delay, needed.notified()).await.ok();
                loop {
                    let change = reflector.next().await;
                    sender.send_modify(|services: &mut Option<BTreeMap<_, _>>| match change {
                        Change::Listed(all) => {
                            *services = Some(all.into_iter().map(|one| (one.metadata, one.spec)).collect())
                        }
                        Change::Applied(one) => drop(services.get_or_insert_default().insert(one.metadata, one.spec)),
                        Change::Deleted(one) => drop(services.get_or_insert_default().remove(&one.metadata)),
                    });
                }
            });
        }
        Self { services, needed }
    }

    /// Asks for the first list now, and waits for it.
    pub async fn listed(&self) {
        self.needed.notify_one();
        drop(self.services.clone().wait_for(Option::is_some).await);
    }

    /// The variables for the `kubernetes` Service, and for every Service in `linked_namespace` if that is given.
    pub fn variables(&self, linked_namespace: Option<&str>) -> BTreeMap<String, String> {
        let mut variables = BTreeMap::new();
        if let Some(services) = &*self.services.borrow() {
            let key = |namespace: &str, name: &str| Name { namespace: namespace.into(), name: name.into() };
            let linked = linked_namespace.into_iter().flat_map(|namespace| {
                services.range(key(namespace, "")..).take_while(move |(found, _)| *found.namespace == *namespace)
            });
            for (key, spec) in services.get_key_value(&key("default", "kubernetes")).into_iter().chain(linked) {
                add_variables(&mut variables, &key.name, spec);
            }
        }
        variables
    }
}

fn add_variables(variables: &mut BTreeMap<String, String>, name: &str, spec: &Spec) {
    let (Some(ip), Some(first)) = (spec.cluster_ip, spec.ports.first()) else { return };
    let env_name = |text: &str| text.to_uppercase().replace('-', "_");
    let url = |port: &Port| format!("{}://{}", port.protocol.name().to_lowercase(), SocketAddr::new(ip, port.port));
    let mut set = |suffix: &str, value: String| variables.insert(format!("{}_{suffix}", env_name(name)), value);
    set("SERVICE_HOST", ip.to_string());
    set("SERVICE_PORT", first.port.to_string());
    set("PORT", url(first));
    for port in &spec.ports {
        if !port.name.is_empty() {
            set(&format!("SERVICE_PORT_{}", env_name(&port.name)), port.port.to_string());
        }
        let link = format!("PORT_{}_{}", port.port, port.protocol.name());
        set(&link, url(port));
        set(&format!("{link}_PROTO"), port.protocol.name().to_lowercase());
        set(&format!("{link}_PORT"), port.port.to_string());
        set(&format!("{link}_ADDR"), ip.to_string());
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_service_gives_dockers_link_variables() {
        let spec = json!({"clusterIP": "fd00::a", "ports": [{"name": "dns-udp", "port": 53, "protocol": "UDP"}]});
        let read = |spec| serde_json::from_value::<Service>(json!({"spec": spec})).unwrap().spec;
        let mut variables = BTreeMap::new();
        add_variables(&mut variables, "kube-dns", &read(spec));
        add_variables(&mut variables, "external", &read(json!({"clusterIP": ""})));
        let wanted = json!({
            "KUBE_DNS_SERVICE_HOST": "fd00::a", "KUBE_DNS_SERVICE_PORT": "53", "KUBE_DNS_SERVICE_PORT_DNS_UDP": "53",
            "KUBE_DNS_PORT": "udp://[fd00::a]:53", "KUBE_DNS_PORT_53_UDP": "udp://[fd00::a]:53",
            "KUBE_DNS_PORT_53_UDP_PROTO": "udp", "KUBE_DNS_PORT_53_UDP_PORT": "53", "KUBE_DNS_PORT_53_UDP_ADDR": "fd00::a",
        });
        assert_eq!(json!(variables), wanted);
    }
}
