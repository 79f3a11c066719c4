//! Objects for tests: written by hand in short, or drawn at random.

use std::collections::BTreeMap;

use keelet_model::document;
use serde_json::{Value, json};

use super::*;

pub fn site() -> Site {
    Site {
        node_name: "here".into(),
        zone: Some("north".into()),
        node_ip: Some([10, 0, 0, 1].into()),
        pods: Some(PodTraffic::From("10.244.0.0/16".parse().unwrap())),
        masquerade_mark: 0x4000,
        ..Site::default()
    }
}

pub fn read<T: Object>(mut base: Value, yaml: &str) -> (Name, Result<Option<T>, String>) {
    document::merge(&mut base, document::parse(yaml.as_bytes()).unwrap());
    T::read(&base.to_string())
}

pub fn service(yaml: &str) -> (Name, Result<Option<Service>, String>) {
    let spec = json!({"clusterIP": "10.96.0.5", "ports": [{"port": 80}]});
    read(json!({"metadata": {"namespace": "n", "name": "s"}, "spec": spec}), yaml)
}

pub fn slice(yaml: &str) -> (Name, Result<Option<Slice>, String>) {
    let metadata = json!({"namespace": "n", "name": "s-1", "labels": {"kubernetes.io/service-name": "s"}});
    read(json!({"metadata": metadata, "addressType": "IPv4", "ports": [{"port": 8080}]}), yaml)
}

pub fn model(services: &[&str], slices: &[&str]) -> Model {
    let mut model = Model::default();
    model.set_sites(vec![site(), Site { family: IpFamily::V6, pods: None, node_ip: None, ..site() }]);
    model.set_services(
        services.iter().map(|yaml| service(yaml)).map(|(name, one)| (name, one.unwrap().unwrap())).collect(),
    );
    model.set_slices(slices.iter().map(|yaml| slice(yaml)).map(|(name, one)| (name, one.unwrap().unwrap())).collect());
    model.settle();
    model
}

/// The first port of one Service with one slice.
pub fn plan(service: &str, slice: &str) -> Port {
    model(&[service], &[slice]).ports(IpFamily::V4)[0].clone()
}

/// A small cluster in which anything may change, and whose Services often want the same addresses and endpoints.
pub struct Churn {
    pub random: fastrand::Rng,
    pub model: Model,
    site: Site,
    services: BTreeMap<Name, String>,
    slices: BTreeMap<Name, String>,
}

impl Churn {
    pub fn new(seed: u64, site: Site) -> Self {
        let mut model = Model::default();
        model.set_sites(vec![site.clone()]);
        Self { random: fastrand::Rng::with_seed(seed), model, site, services: BTreeMap::new(), slices: BTreeMap::new() }
    }

    /// Makes a few changes.
    pub fn step(&mut self) -> Changes {
        for _ in 0..self.random.usize(1..4) {
            let number = self.random.u8(1..6);
            let stays = self.random.u8(..5) > 0;
            let name = Name::new("n", &format!("s{number}"));
            if self.random.bool() {
                let json = self.service(number).to_string();
                self.model.set_service(name.clone(), Service::read(&json).1.unwrap().filter(|_| stays));
                _ = if stays { self.services.insert(name, json) } else { self.services.remove(&name) };
            } else {
                let json = self.slice(number).to_string();
                self.model.set_slice(name.clone(), Slice::read(&json).1.unwrap().filter(|_| stays));
                _ = if stays { self.slices.insert(name, json) } else { self.slices.remove(&name) };
            }
        }
        self.model.settle()
    }

    /// A model that has seen only the present.
    pub fn fresh(&self) -> Model {
        fn all<T: Object>(objects: &BTreeMap<Name, String>) -> Vec<(Name, T)> {
            objects.values().map(|json| T::read(json)).map(|(name, one)| (name, one.unwrap().unwrap())).collect()
        }
        let mut model = Model::default();
        model.set_services(all(&self.services));
        model.set_slices(all(&self.slices));
        model.set_sites(vec![self.site.clone()]);
        model.settle();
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
    pub fn borrowed(&self) -> (Vec<&Port>, Vec<&Port>) {
        (self.old.iter().collect(), self.new.iter().collect())
    }
}
