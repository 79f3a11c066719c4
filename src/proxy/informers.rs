//! The tasks that watch Services, EndpointSlices, ServiceCIDRs, the Node and this node's pods, and send each change to
//! the sync loop. None of them returns.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::discovery::v1 as discovery;
use k8s_openapi::api::networking::v1 as networking;
use keelet_config::{Config, Release};
use keelet_model::{Node, ObjectMeta};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use tokio::sync::mpsc::Sender;
use tracing::{info, warn};

use super::error::ApiError;
use super::input::{Input, Update};
use super::model::{ApiObject, EndpointSlice, LocalPods, MalformedObject, NamespacedName, Service};
use crate::client::protobuf::{self, FromProtobuf};
use crate::client::reflector::{Change, Page, Reflector};
use crate::client::services::{ServiceLink, Services};
use crate::client::{self, ApiClient, resource_path, service_objects};
use crate::pod;
use crate::problems::Problem;

/// An object that is parsed on its own, so that a malformed one does not fail the list that contains it.
pub struct Lenient<T>(pub NamespacedName, pub Result<Option<T>, MalformedObject>);

impl<'de, T: ApiObject> Deserialize<'de> for Lenient<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (name, read) = T::read(Box::<RawValue>::deserialize(deserializer)?.get());
        Ok(Self(name, read))
    }
}

impl<T: ApiObject> FromProtobuf for Lenient<T> {
    const KIND: &str = T::KIND;

    fn from_protobuf(object: &[u8]) -> Result<Self, client::Error> {
        let (name, read) = T::read_protobuf(object);
        Ok(Self(name, read))
    }
}

impl<T: ApiObject> Lenient<T> {
    fn skip_if_malformed(self) -> (NamespacedName, Option<T>) {
        let Self(name, read) = self;
        let skip = |error: MalformedObject| warn!(name = ?name.to_string(), problem = error.to_string(), "skipping a malformed {}", T::KIND);
        let object = read.map_err(skip).ok().flatten();
        (name, object)
    }
}

/// A Service as the proxier reads it, and as containers' variables need it.
struct WatchedService(Lenient<Service>, Option<ServiceLink>);

impl WatchedService {
    fn of(wire: service_objects::Service) -> Self {
        let link = ServiceLink::of(&wire);
        let (name, read) = Service::from_wire(wire);
        Self(Lenient(name, read), Some(link))
    }
}

impl<'de> Deserialize<'de> for WatchedService {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = Box::<RawValue>::deserialize(deserializer)?;
        Ok(serde_json::from_str(json.get()).map(Self::of).unwrap_or_else(|_| {
            let (name, read) = Service::read(json.get());
            Self(Lenient(name, read), None)
        }))
    }
}

impl FromProtobuf for WatchedService {
    const KIND: &str = Service::KIND;

    fn from_protobuf(object: &[u8]) -> Result<Self, client::Error> {
        protobuf::decode(object).map(Self::of).or_else(|_| Ok(Self(Lenient::from_protobuf(object)?, None)))
    }
}

/// Watches the Services that have a cluster IP, and shares the watch with `informer` while it works.
pub async fn services(api: ApiClient, config: Arc<Config>, informer: Services, inputs: Sender<Input>) {
    let mut watch = client::services::reflector::<WatchedService>(api).starting_from_watch_cache();
    let mut shared = Some(informer.share_watch());
    // Services do not wait for the release to be known, and are routed meanwhile.
    let skips_labelled = || config.emulation.known_release().is_some_and(Release::skips_services_labelled_headless);
    let is_routed = |service: &Service| !(service.is_labelled_headless && skips_labelled());
    let mut listed_links = Vec::new();
    loop {
        let (change, links) = match next_change(&mut watch, Service::KIND, || shared = None).await {
            Change::Listed(page) => {
                if page.is_first {
                    listed_links.clear();
                }
                let page = page.filter_map(|WatchedService(one, link)| {
                    listed_links.extend(link);
                    Some(one)
                });
                let links = page.is_last.then(|| {
                    shared.get_or_insert_with(|| informer.share_watch());
                    Change::Listed(std::mem::take(&mut listed_links))
                });
                (Change::Listed(page), links)
            }
            Change::Applied(WatchedService(one, link)) => (Change::Applied(one), link.map(Change::Applied)),
            Change::Deleted(WatchedService(one, link)) => (Change::Deleted(one), link.map(Change::Deleted)),
        };
        if let Some((shared, links)) = shared.as_ref().zip(links) {
            shared.apply(links);
        }
        inputs.send(Input::Services(update_for(change, is_routed))).await.ok();
    }
}

/// Watches the EndpointSlices of all Services but headless ones.
pub async fn endpoint_slices(api: ApiClient, inputs: Sender<Input>) {
    let mut watch = Reflector::new(api, &resource_path::collection::<discovery::EndpointSlice>(), "")
        .with_labels("!service.kubernetes.io/headless")
        .starting_from_watch_cache()
        .with_offline_cache()
        .in_protobuf();
    loop {
        let change = next_change(&mut watch, EndpointSlice::KIND, || {}).await;
        inputs.send(Input::Slices(update_for(change, |_| true))).await.ok();
    }
}

fn update_for<T: ApiObject>(change: Change<Lenient<T>, Page<Lenient<T>>>, is_wanted: impl Fn(&T) -> bool) -> Update<T> {
    match change {
        Change::Listed(page) => Update::Page(page.filter_map(|one| {
            let (name, one) = one.skip_if_malformed();
            Some((name, one.filter(&is_wanted)?))
        })),
        Change::Applied(one) => {
            let (name, one) = one.skip_if_malformed();
            Update::One(name, one.filter(&is_wanted))
        }
        Change::Deleted(Lenient(name, _)) => Update::One(name, None),
    }
}

pub async fn node(api: ApiClient, name: String, inputs: Sender<Input>) {
    let mut watch =
        Reflector::<Node>::new(api, &resource_path::collection::<core::Node>(), &format!("metadata.name={name}"))
            .starting_from_watch_cache()
            .with_offline_cache()
            .in_protobuf();
    let mut listed = Vec::new();
    loop {
        let node = match next_change(&mut watch, "Node", || {}).await {
            Change::Listed(page) => match page.add_to(&mut listed) {
                Some(mut all) => all.pop(),
                None => continue,
            },
            Change::Applied(node) => Some(node),
            Change::Deleted(_) => None,
        };
        inputs.send(Input::Node(node.map(Box::new))).await.ok();
    }
}

/// Watches the ServiceCIDRs, in which the nftables mode drops traffic to unallocated addresses.
pub async fn service_cidrs(api: ApiClient, inputs: Sender<Input>) {
    #[derive(Deserialize)]
    struct ServiceCidr {
        metadata: ObjectMeta,
        #[serde(default)]
        spec: Spec,
    }
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Spec {
        cidrs: Vec<String>,
    }

    let mut watch = Reflector::<ServiceCidr>::new(api, &resource_path::collection::<networking::ServiceCIDR>(), "")
        .starting_from_watch_cache()
        .with_offline_cache();
    let mut known = BTreeMap::new();
    // The first sync waits for this list. An error counts as an empty list, because Services work without the ranges.
    let mut change = watch.try_next_in_pages().await.unwrap_or(Change::Listed(Page::whole(Vec::new())));
    let mut listed = Vec::new();
    loop {
        match change {
            Change::Listed(page) => {
                if let Some(all) = page.add_to(&mut listed) {
                    known = all.into_iter().map(|one| (one.metadata.name, one.spec.cidrs)).collect();
                }
            }
            Change::Applied(one) => drop(known.insert(one.metadata.name, one.spec.cidrs)),
            Change::Deleted(one) => drop(known.remove(&one.metadata.name)),
        }
        let ranges = known.values().flatten().filter_map(|text| text.parse().ok()).collect();
        inputs.send(Input::ServiceCidrs(ranges)).await.ok();
        change = next_change(&mut watch, "ServiceCIDR", || {}).await;
    }
}

/// Sends the readiness and addresses of this node's pods, which the node knows before the EndpointSlices do.
pub async fn local_pods(pods: pod::PodStore, inputs: Sender<Input>) {
    let mut last_sent = LocalPods::new();
    let mut changes = pods.changes();
    loop {
        let current = pods.endpoints();
        if current != last_sent {
            last_sent = current;
            inputs.send(Input::Pods(last_sent.clone())).await.ok();
        }
        changes.changed().await.ok();
    }
}

/// Retries until the watch delivers a change. A failure is logged when it begins, and when it turns from or into a
/// missing permission.
async fn next_change<T: DeserializeOwned + Send + 'static>(
    watch: &mut Reflector<T>,
    kind: &str,
    mut on_error: impl FnMut(),
) -> Change<T, Page<T>> {
    let mut was_forbidden = None;
    let mut refusal = None;
    loop {
        match watch.try_next_in_pages().await.map_err(ApiError) {
            Ok(change) => {
                if was_forbidden.is_some() {
                    info!("the proxier's watch of {kind}s works again");
                }
                return change;
            }
            Err(error) => {
                on_error();
                if error.is_forbidden() {
                    let problem = refusal.get_or_insert_with(|| Problem::WatchRefused.about(kind));
                    problem.report(format!("the proxier cannot watch {kind}s: {error}"));
                } else if was_forbidden != Some(false) {
                    warn!(problem = error.to_string(), "the proxier cannot watch {kind}s");
                }
                was_forbidden = Some(error.is_forbidden());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The offline cache finds a watch's file by its path, so the paths must not change with the library.
    #[test]
    fn collection_paths_are_the_api_servers() {
        assert_eq!(resource_path::collection::<core::Service>(), "/api/v1/services");
        assert_eq!(resource_path::collection::<core::Node>(), "/api/v1/nodes");
        assert_eq!(resource_path::collection::<discovery::EndpointSlice>(), "/apis/discovery.k8s.io/v1/endpointslices");
        assert_eq!(resource_path::collection::<networking::ServiceCIDR>(), "/apis/networking.k8s.io/v1/servicecidrs");
    }
}
