//! The environment variables that Services give to containers.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1;
use keelet_model::Protocol;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use super::protobuf::{self, FromProtobuf};
use super::reflector::{Change, Reflector};
use super::{ApiClient, Error, resource_path, service_objects};
use crate::supervisor;

/// What the variables need of a Service.
#[derive(Deserialize)]
#[serde(from = "service_objects::Service")]
pub struct ServiceLink {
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

impl ServiceLink {
    pub fn of(service_objects::Service { metadata, spec, .. }: &service_objects::Service) -> Self {
        let ports = spec.ports.iter().filter_map(|port| {
            Some(Port { protocol: port.protocol()?, port: port.port.try_into().ok()?, name: port.name.as_str().into() })
        });
        Self {
            metadata: Name { namespace: metadata.namespace.as_str().into(), name: metadata.name.as_str().into() },
            spec: Spec { cluster_ip: spec.cluster_ip.parse().ok(), ports: ports.collect() },
        }
    }
}

impl From<service_objects::Service> for ServiceLink {
    fn from(service: service_objects::Service) -> Self {
        Self::of(&service)
    }
}

impl FromProtobuf for ServiceLink {
    const KIND: &str = "Service";

    fn from_protobuf(object: &[u8]) -> Result<Self, Error> {
        protobuf::decode::<service_objects::Service>(object).map(Self::from)
    }
}

/// A reflector of all Services that have a cluster IP.
pub fn reflector<T: DeserializeOwned + FromProtobuf + Send + 'static>(api: ApiClient) -> Reflector<T> {
    Reflector::new(api, &resource_path::collection::<v1::Service>(), "spec.clusterIP!=None")
        .with_offline_cache()
        .in_protobuf()
}

/// An informer of the Services that have a cluster IP. While the proxier's watch works, that one serves both, because
/// every node watches every Service.
#[derive(Clone, Default)]
pub struct Services {
    /// Holds `None` until the Services have been listed once.
    services: watch::Sender<Option<BTreeMap<Name, Spec>>>,
    /// The number of [`SharedWatch`]es.
    shared_watches: watch::Sender<usize>,
    needed: Arc<Notify>,
}

/// Another's watch of [`reflector`]. The informer makes no request of its own until this is dropped.
pub struct SharedWatch(Services);

impl SharedWatch {
    /// The first change has to be a list.
    pub fn apply(&self, change: Change<ServiceLink>) {
        self.0.apply(change);
    }
}

impl Drop for SharedWatch {
    fn drop(&mut self) {
        self.0.shared_watches.send_modify(|count| *count -= 1);
    }
}

impl Services {
    /// Starts the informer. Its first list waits until a container needs it, or for `delay` at most, so that the
    /// proxier can begin to share its watch.
    pub fn watch(api: &ApiClient, delay: Duration) -> Self {
        let informer = Self::default();
        if !api.is_standalone() {
            supervisor::spawn_vital("Service informer", informer.clone().run(api.clone(), delay));
        }
        informer
    }

    async fn run(self, api: ApiClient, delay: Duration) {
        let mut shared_watches = self.shared_watches.subscribe();
        // It exists from the start, so that its file in the offline cache counts as used.
        let mut own_watch = reflector(api.clone());
        timeout(delay, self.needed.notified()).await.ok();
        loop {
            drop(shared_watches.wait_for(|count| *count == 0).await);
            loop {
                tokio::select! {
                    biased;
                    _ = shared_watches.wait_for(|count| *count > 0) => break,
                    change = own_watch.next() => self.apply(change),
                }
            }
            own_watch = reflector(api.clone());
        }
    }

    fn apply(&self, change: Change<ServiceLink>) {
        self.services.send_modify(|services| match change {
            Change::Listed(all) => {
                // The old list goes first, so that the two are never in memory as maps together.
                *services = None;
                *services = Some(all.into_iter().map(|one| (one.metadata, one.spec)).collect());
            }
            Change::Applied(one) => drop(services.get_or_insert_default().insert(one.metadata, one.spec)),
            Change::Deleted(one) => drop(services.get_or_insert_default().remove(&one.metadata)),
        });
    }

    pub fn share_watch(&self) -> SharedWatch {
        self.shared_watches.send_modify(|count| *count += 1);
        SharedWatch(self.clone())
    }

    /// Asks for the first list now, and waits for it.
    pub async fn listed(&self) {
        self.needed.notify_one();
        drop(self.services.subscribe().wait_for(Option::is_some).await);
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
        let read = |spec| serde_json::from_value::<ServiceLink>(json!({"spec": spec})).unwrap().spec;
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
