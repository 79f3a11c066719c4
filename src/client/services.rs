//! The environment variables that Services give to containers.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use keelet_model::{Protocol, text_or_default};
use serde::Deserialize;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use super::ApiClient;
use super::watch::{Change, Watch};
use crate::supervisor;

#[derive(Deserialize)]
struct Service {
    metadata: Name,
    spec: Spec,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Deserialize)]
struct Name {
    namespace: Box<str>,
    name: Box<str>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    #[serde(rename = "clusterIP", deserialize_with = "text_or_default")]
    cluster_ip: Option<IpAddr>,
    ports: Box<[Port]>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Port {
    name: Box<str>,
    port: u16,
    protocol: Protocol,
}

/// Holds `None` until the Services have been listed once.
#[derive(Clone)]
pub struct Services {
    known: watch::Receiver<Option<BTreeMap<Name, Spec>>>,
    needed: Arc<Notify>,
}

impl Services {
    /// The list waits until a container needs it, or for `delay` at most, so that the proxier's lists can go first.
    pub fn watch(api: &ApiClient, delay: Duration) -> Self {
        let (sender, known) = watch::channel(None);
        let needed = Arc::new(Notify::new());
        let mut watch = Watch::<Service>::new(api.clone(), "/api/v1/services", "spec.clusterIP!=None").remembered();
        if !api.is_standalone() {
            let needed = needed.clone();
            supervisor::spawn_vital("Service informer", async move {
                timeout(delay, needed.notified()).await.ok();
                loop {
                    let change = watch.next().await;
                    sender.send_modify(|known: &mut Option<BTreeMap<_, _>>| match change {
                        Change::Listed(all) => {
                            *known = Some(all.into_iter().map(|one| (one.metadata, one.spec)).collect())
                        }
                        Change::Applied(one) => drop(known.get_or_insert_default().insert(one.metadata, one.spec)),
                        Change::Deleted(one) => drop(known.get_or_insert_default().remove(&one.metadata)),
                    });
                }
            });
        }
        Self { known, needed }
    }

    pub async fn listed(&self) {
        self.needed.notify_one();
        drop(self.known.clone().wait_for(Option::is_some).await);
    }

    /// For the API server's own Service and, if given, for all in one namespace.
    pub fn variables(&self, linked_namespace: Option<&str>) -> BTreeMap<String, String> {
        let mut variables = BTreeMap::new();
        if let Some(known) = &*self.known.borrow() {
            let key = |namespace: &str, name: &str| Name { namespace: namespace.into(), name: name.into() };
            let linked = linked_namespace.into_iter().flat_map(|namespace| {
                known.range(key(namespace, "")..).take_while(move |(found, _)| *found.namespace == *namespace)
            });
            for (key, spec) in known.get_key_value(&key("default", "kubernetes")).into_iter().chain(linked) {
                add_variables(&mut variables, &key.name, spec);
            }
        }
        variables
    }
}

fn add_variables(variables: &mut BTreeMap<String, String>, name: &str, spec: &Spec) {
    let (Some(ip), Some(first)) = (spec.cluster_ip, spec.ports.first()) else { return };
    let shout = |text: &str| text.to_uppercase().replace('-', "_");
    let url = |port: &Port| format!("{}://{}", port.protocol.name().to_lowercase(), SocketAddr::new(ip, port.port));
    let mut set = |suffix: &str, value: String| variables.insert(format!("{}_{suffix}", shout(name)), value);
    set("SERVICE_HOST", ip.to_string());
    set("SERVICE_PORT", first.port.to_string());
    set("PORT", url(first));
    for port in &spec.ports {
        if !port.name.is_empty() {
            set(&format!("SERVICE_PORT_{}", shout(&port.name)), port.port.to_string());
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
        let mut variables = BTreeMap::new();
        add_variables(&mut variables, "kube-dns", &serde_json::from_value(spec).unwrap());
        add_variables(&mut variables, "external", &serde_json::from_value(json!({"clusterIP": ""})).unwrap());
        let wanted = json!({
            "KUBE_DNS_SERVICE_HOST": "fd00::a", "KUBE_DNS_SERVICE_PORT": "53", "KUBE_DNS_SERVICE_PORT_DNS_UDP": "53",
            "KUBE_DNS_PORT": "udp://[fd00::a]:53", "KUBE_DNS_PORT_53_UDP": "udp://[fd00::a]:53",
            "KUBE_DNS_PORT_53_UDP_PROTO": "udp", "KUBE_DNS_PORT_53_UDP_PORT": "53", "KUBE_DNS_PORT_53_UDP_ADDR": "fd00::a",
        });
        assert_eq!(json!(variables), wanted);
    }
}
