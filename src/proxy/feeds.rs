//! The watches that feed the proxier.

use std::collections::BTreeMap;

use http::StatusCode;
use ipnet::IpNet;
use keelet_host::network::ip_family::IpFamily;
use keelet_model::{Meta, Node};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use tokio::sync::mpsc::Sender;
use tokio::sync::oneshot;
use tracing::{info, warn};

use super::model::{Explanation, LocalPods, Name, Object, Service, Slice};
use crate::client::watch::{Change, Watch};
use crate::client::{ApiClient, Error};
use crate::pod;

pub enum Input {
    Services(Update<Service>),
    Slices(Update<Slice>),
    Node(Option<Box<Node>>),
    ServiceCidrs(Vec<IpNet>),
    Pods(LocalPods),
    Question(Name, oneshot::Sender<Result<Explanation, String>>),
}

pub enum Update<T> {
    All(Vec<(Name, T)>),
    One(Name, Option<T>),
}

/// An object that is read on its own, so that a malformed one spoils no list.
struct Lenient<T>(Name, Result<Option<T>, String>);

impl<'de, T: Object> Deserialize<'de> for Lenient<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (name, read) = T::read(Box::<RawValue>::deserialize(deserializer)?.get());
        Ok(Self(name, read))
    }
}

impl<T: Object> Lenient<T> {
    fn or_skipped(self) -> (Name, Option<T>) {
        let Self(name, read) = self;
        let skip = |problem| warn!(name = ?name.to_string(), problem, "skipping a malformed {}", T::KIND);
        let object = read.map_err(skip).ok().flatten();
        (name, object)
    }
}

pub async fn services(api: ApiClient, inputs: Sender<Input>) {
    let watch = Watch::new(api, "/api/v1/services", "spec.clusterIP!=None");
    objects(watch.with_labels("!service.kubernetes.io/service-proxy-name"), Input::Services, inputs).await;
}

/// Each Service that has a load balancer IP of a family in which its source ranges admit nobody, with that family.
pub async fn closed_families(api: &ApiClient) -> Result<Vec<(String, &'static str)>, Error> {
    #[derive(Deserialize)]
    struct List {
        items: Vec<Lenient<Service>>,
    }
    let list: List = api.get("/api/v1/services?fieldSelector=spec.type%3DLoadBalancer").await?;
    let mut closed = Vec::new();
    for (name, service) in list.items.into_iter().filter_map(|Lenient(name, read)| Some((name, read.ok()??))) {
        let is_closed = |family: &IpFamily| {
            service.balancer_ips.iter().any(|ip| family.has(*ip))
                && service.allowed_sources(*family) == Some(Vec::new())
        };
        closed.extend(IpFamily::BOTH.into_iter().filter(is_closed).map(|family| (name.to_string(), family.name())));
    }
    Ok(closed)
}

pub async fn slices(api: ApiClient, inputs: Sender<Input>) {
    let watch = Watch::new(api, "/apis/discovery.k8s.io/v1/endpointslices", "");
    objects(watch.with_labels("!service.kubernetes.io/headless"), Input::Slices, inputs).await;
}

async fn objects<T: Object>(watch: Watch<Lenient<T>>, input: fn(Update<T>) -> Input, inputs: Sender<Input>) {
    let mut watch = watch.starting_from_cache().remembered();
    loop {
        let update = match next(&mut watch, T::KIND).await {
            Change::Listed(all) => Update::All(
                all.into_iter().map(Lenient::or_skipped).filter_map(|(name, one)| Some((name, one?))).collect(),
            ),
            Change::Applied(one) => {
                let (name, one) = one.or_skipped();
                Update::One(name, one)
            }
            Change::Deleted(Lenient(name, _)) => Update::One(name, None),
        };
        inputs.send(input(update)).await.ok();
    }
}

pub async fn node(api: ApiClient, name: String, inputs: Sender<Input>) {
    let mut watch = Watch::<Box<Node>>::new(api, "/api/v1/nodes", &format!("metadata.name={name}"))
        .starting_from_cache()
        .remembered();
    loop {
        let node = match next(&mut watch, "Node").await {
            Change::Listed(mut all) => all.pop(),
            Change::Applied(node) => Some(node),
            Change::Deleted(_) => None,
        };
        inputs.send(Input::Node(node)).await.ok();
    }
}

pub async fn service_cidrs(api: ApiClient, inputs: Sender<Input>) {
    #[derive(Deserialize)]
    struct ServiceCidr {
        metadata: Meta,
        #[serde(default)]
        spec: Spec,
    }
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Spec {
        cidrs: Vec<String>,
    }

    let mut watch = Watch::<ServiceCidr>::new(api, "/apis/networking.k8s.io/v1/servicecidrs", "")
        .starting_from_cache()
        .remembered();
    let mut known = BTreeMap::new();
    // The first sync waits for an answer, but can do with a refusal.
    let mut change = watch.try_next().await.unwrap_or(Change::Listed(Vec::new()));
    loop {
        match change {
            Change::Listed(all) => known = all.into_iter().map(|one| (one.metadata.name, one.spec.cidrs)).collect(),
            Change::Applied(one) => drop(known.insert(one.metadata.name, one.spec.cidrs)),
            Change::Deleted(one) => drop(known.remove(&one.metadata.name)),
        }
        inputs
            .send(Input::ServiceCidrs(known.values().flatten().filter_map(|text| text.parse().ok()).collect()))
            .await
            .ok();
        change = next(&mut watch, "ServiceCIDR").await;
    }
}

pub async fn pods(pods: pod::PodStore, inputs: Sender<Input>) {
    let mut told = LocalPods::new();
    let mut changes = pods.changes();
    loop {
        let current = pods.reach();
        if current != told {
            told = current;
            inputs.send(Input::Pods(told.clone())).await.ok();
        }
        changes.changed().await.ok();
    }
}

async fn next<T: DeserializeOwned + Send + 'static>(watch: &mut Watch<T>, kind: &str) -> Change<T> {
    let mut last_problem = None;
    loop {
        match watch.try_next().await.map_err(|error| (error.is(StatusCode::FORBIDDEN), explain(&error))) {
            Ok(change) => {
                last_problem.inspect(|_| info!("the proxier's watch of {kind}s works again"));
                return change;
            }
            Err((is_forbidden, problem)) => {
                if last_problem.replace(is_forbidden) != Some(is_forbidden) {
                    warn!(problem, "the proxier cannot watch {kind}s");
                }
            }
        }
    }
}

pub fn explain(error: &Error) -> String {
    match error.is(StatusCode::FORBIDDEN) {
        true => format!("{error}; to let nodes do this, apply packaging/proxy-rbac.yaml"),
        false => error.to_string(),
    }
}
