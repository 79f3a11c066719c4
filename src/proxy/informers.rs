//! The tasks that watch Services, EndpointSlices, ServiceCIDRs and this node's pods, and send each change to the sync
//! loop. None of them returns.

use std::collections::BTreeMap;
use std::convert::identity;
use std::sync::Arc;

use k8s_openapi::api::discovery::v1 as discovery;
use k8s_openapi::api::networking::v1 as networking;
use keelet_config::{Config, Release};
use keelet_model::ObjectMeta;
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
use crate::problems::{Problem, ProblemGuard};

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
    let mut failures = FailureLog::new(Service::KIND);
    let mut listed_links = Vec::new();
    loop {
        let Some(change) = failures.unless_failed(watch.try_next_in_pages().await) else {
            shared = None;
            continue;
        };
        let (change, links) = match change {
            Change::Listed(page) => {
                let (page, links) = page.unzip(|WatchedService(one, link)| (one, link));
                let links = links.filter_map(identity).add_to(&mut listed_links);
                if links.is_some() {
                    shared.get_or_insert_with(|| informer.share_watch());
                }
                (Change::Listed(page), links.map(Change::Listed))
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
    let mut failures = FailureLog::new(EndpointSlice::KIND);
    loop {
        let Some(change) = failures.unless_failed(watch.try_next_in_pages().await) else { continue };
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
    let mut failures = FailureLog::new("ServiceCIDR");
    let mut known = BTreeMap::new();
    let mut has_sent = false;
    loop {
        match failures.unless_failed(watch.try_next().await) {
            Some(Change::Listed(all)) => {
                known = all.into_iter().map(|one| (one.metadata.name, one.spec.cidrs)).collect();
            }
            Some(Change::Applied(one)) => drop(known.insert(one.metadata.name, one.spec.cidrs)),
            Some(Change::Deleted(one)) => drop(known.remove(&one.metadata.name)),
            None if has_sent => continue,
            // The first sync waits for the ranges. It gets none, because Services work without them.
            None => {}
        }
        let ranges = known.values().flatten().filter_map(|text| text.parse().ok()).collect();
        inputs.send(Input::ServiceCidrs(ranges)).await.ok();
        has_sent = true;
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

/// Logs the failure of a watch when it begins, when it turns from a missing permission into another, and when it ends.
pub struct FailureLog {
    kind: &'static str,
    /// It is `None` while the watch works.
    was_forbidden: Option<bool>,
    refusal: Option<ProblemGuard>,
}

impl FailureLog {
    pub fn new(kind: &'static str) -> Self {
        Self { kind, was_forbidden: None, refusal: None }
    }

    /// Returns the change that the watch has delivered, or `None` after an error.
    pub fn unless_failed<C>(&mut self, outcome: Result<C, client::Error>) -> Option<C> {
        let kind = self.kind;
        match outcome.map_err(ApiError) {
            Ok(change) => {
                if self.was_forbidden.is_some() {
                    info!("the proxier's watch of {kind}s works again");
                    *self = Self::new(kind);
                }
                Some(change)
            }
            Err(error) => {
                if error.is_forbidden() {
                    let problem = self.refusal.get_or_insert_with(|| Problem::WatchRefused.about(kind));
                    problem.report(format!("the proxier cannot watch {kind}s: {error}"));
                } else if self.was_forbidden != Some(false) {
                    warn!(problem = error.to_string(), "the proxier cannot watch {kind}s");
                }
                self.was_forbidden = Some(error.is_forbidden());
                None
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1 as core;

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
