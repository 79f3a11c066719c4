//! Objects for tests, either given as short YAML or drawn at random.

use std::collections::BTreeMap;

use keelet_model::document;
use serde_json::{Value, json};

use super::*;

pub fn facts() -> NodeFacts {
    NodeFacts {
        node_name: "here".into(),
        zone: Some("north".into()),
        node_ip: Some([10, 0, 0, 1].into()),
        local_detector: Some(LocalDetector::Cidr("10.244.0.0/16".parse().unwrap())),
        masquerade_mark: 0x4000,
        ..NodeFacts::default()
    }
}

pub fn read<T: ApiObject>(mut base: Value, yaml: &str) -> (NamespacedName, Result<Option<T>, MalformedObject>) {
    document::merge(&mut base, document::parse(yaml.as_bytes()).unwrap());
    T::read(&base.to_string())
}

pub fn service(yaml: &str) -> (NamespacedName, Result<Option<Service>, MalformedObject>) {
    let spec = json!({"clusterIP": "10.96.0.5", "ports": [{"port": 80}]});
    read(json!({"metadata": {"namespace": "n", "name": "s"}, "spec": spec}), yaml)
}

pub fn slice(yaml: &str) -> (NamespacedName, Result<Option<EndpointSlice>, MalformedObject>) {
    let metadata = json!({"namespace": "n", "name": "s-1", "labels": {"kubernetes.io/service-name": "s"}});
    read(json!({"metadata": metadata, "addressType": "IPv4", "ports": [{"port": 8080}]}), yaml)
}

pub fn model(services: &[&str], slices: &[&str]) -> Model {
    let mut model = Model::default();
    model.set_node_facts(vec![
        facts(),
        NodeFacts { family: IpFamily::V6, local_detector: None, node_ip: None, ..facts() },
    ]);
    let valid = services.iter().map(|yaml| service(yaml)).map(|(name, one)| (name, one.unwrap().unwrap()));
    model.list_services(Page::whole(valid.collect()));
    let valid = slices.iter().map(|yaml| slice(yaml)).map(|(name, one)| (name, one.unwrap().unwrap()));
    model.list_slices(Page::whole(valid.collect()));
    model.replan();
    model
}

/// Plans one Service with one slice, and returns its first port.
pub fn plan(service: &str, slice: &str) -> PortPlan {
    model(&[service], &[slice]).ports(IpFamily::V4)[0].clone()
}

/// A small cluster that changes at random, and whose Services often ask for the same addresses and endpoints.
pub struct RandomCluster {
    pub random: fastrand::Rng,
    pub model: Model,
    facts: NodeFacts,
    services: BTreeMap<NamespacedName, String>,
    slices: BTreeMap<NamespacedName, String>,
}

impl RandomCluster {
    pub fn new(seed: u64, facts: NodeFacts) -> Self {
        let mut model = Model::default();
        model.set_node_facts(vec![facts.clone()]);
        Self {
            random: fastrand::Rng::with_seed(seed),
            model,
            facts,
            services: BTreeMap::new(),
            slices: BTreeMap::new(),
        }
    }

    /// Makes a few random changes, and plans again.
    pub fn step(&mut self) -> Changes {
        for _ in 0..self.random.usize(1..4) {
            let number = self.random.u8(1..6);
            let stays = self.random.u8(..5) > 0;
            let name = NamespacedName::new("n", &format!("s{number}"));
            if self.random.bool() {
                let json = self.service(number).to_string();
                self.model.set_service(name.clone(), Service::read(&json).1.unwrap().filter(|_| stays));
                _ = if stays { self.services.insert(name, json) } else { self.services.remove(&name) };
            } else {
                let json = self.slice(number).to_string();
                self.model.set_slice(name.clone(), EndpointSlice::read(&json).1.unwrap().filter(|_| stays));
                _ = if stays { self.slices.insert(name, json) } else { self.slices.remove(&name) };
            }
        }
        self.model.replan()
    }

    /// A new model that is given only the current objects, and none of their history.
    pub fn fresh(&self) -> Model {
        fn all<T: ApiObject>(objects: &BTreeMap<NamespacedName, String>) -> Vec<(NamespacedName, T)> {
            objects.values().map(|json| T::read(json)).map(|(name, one)| (name, one.unwrap().unwrap())).collect()
        }
        let mut model = Model::default();
        model.list_services(Page::whole(all(&self.services)));
        model.list_slices(Page::whole(all(&self.slices)));
        model.set_node_facts(vec![self.facts.clone()]);
        model.replan();
        model
    }

    fn pick<T: Clone>(&mut self, options: &[T]) -> T {
        options[self.random.usize(..options.len())].clone()
    }

    fn some<T: Clone>(&mut self, options: &[T]) -> Vec<T> {
        options.iter().filter(|_| self.random.u8(..5) < 2).cloned().collect()
    }

    fn service(&mut self, number: u8) -> Value {
        let node_port = self.pick(&[0, 30000 + u16::from(number)]);
        let ports = [("a", "TCP", 80), ("b", "UDP", 80), ("c", "SCTP", 30001), ("d", "TCP", 30001)];
        let ports = self.some(&ports).into_iter().map(|(name, protocol, port)| {
            json!({"name": name, "protocol": protocol, "port": port, "nodePort": if name == "d" { 0 } else { node_port }})
        });
        json!({
            "metadata": {"namespace": "n", "name": format!("s{number}")},
            "spec": {
                "clusterIP": format!("10.96.0.{number}"),
                "ports": ports.collect::<Value>(),
                "externalIPs": self.some(&["192.0.2.1", "10.0.0.1", "10.96.0.1"]),
                "loadBalancerSourceRanges": self.some(&["10.0.0.0/8", "198.51.100.7/32"]),
                "internalTrafficPolicy": self.pick(&["Cluster", "Local"]),
                "externalTrafficPolicy": self.pick(&["Cluster", "Local"]),
                "sessionAffinity": self.pick(&["None", "ClientIP"]),
                "healthCheckNodePort": 31000 + u16::from(number),
            },
            "status": {"loadBalancer": {"ingress": self.some(&[json!({"ip": "192.0.2.1"}), json!({"ip": "192.0.2.2"})])}},
        })
    }

    fn slice(&mut self, number: u8) -> Value {
        let service = format!("s{}", self.pick(&[number, number, 1]));
        let ports = [("a", "TCP"), ("b", "UDP"), ("c", "SCTP"), ("d", "TCP")];
        let endpoints = self.some(&[1, 2, 3, 4, 5]).into_iter().map(|host| {
            let conditions = json!({"ready": self.random.u8(..4) > 0, "terminating": self.random.bool()});
            json!({"addresses": [format!("10.244.0.{host}")], "nodeName": self.pick(&["here", "there"]), "conditions": conditions})
        });
        json!({
            "metadata": {"namespace": "n", "name": format!("s{number}"), "labels": {"kubernetes.io/service-name": service}},
            "addressType": "IPv4",
            "ports": ports.map(|(name, protocol)| json!({"name": name, "protocol": protocol, "port": 8080})),
            "endpoints": endpoints.collect::<Value>(),
        })
    }
}

impl Changes {
    pub fn borrowed(&self) -> (Vec<&PortPlan>, Vec<&PortPlan>) {
        (self.old.iter().collect(), self.new.iter().collect())
    }
}
