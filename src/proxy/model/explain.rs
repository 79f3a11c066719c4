//! Where one Service's traffic goes, and why, for `keelet explain`.

use std::collections::BTreeSet;
use std::fmt;
use std::net::SocketAddr;

use serde::Serialize;

use super::objects::ServicePort;
use super::plan::{Candidate, Inputs};
use super::{Fate, Frontend, Kind, Model, Name, Port, Scope, plan};

#[derive(Serialize)]
pub struct Explanation {
    service: String,
    pub mode: &'static str,
    /// Why the kernel may not yet do as this says.
    pub problems: Vec<String>,
    ports: Vec<PortReport>,
}

#[derive(Serialize)]
struct PortReport {
    name: String,
    protocol: &'static str,
    family: &'static str,
    frontends: Vec<Door>,
    endpoints: Vec<Backend>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Door {
    kind: String,
    address: SocketAddr,
    goes_to: Vec<SocketAddr>,
    why: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Backend {
    address: SocketAddr,
    node: Option<Box<str>>,
    is_used: bool,
    why: &'static str,
}

impl Model {
    /// `None` for a Service that is not routed.
    pub fn explain(&self, name: &Name) -> Option<Explanation> {
        let service = self.services.get(name)?;
        let slices = self.slices_of(name).collect::<Vec<_>>();
        let plans = self.plan(name);
        let mut ports = Vec::new();
        for site in &self.sites {
            let inputs = Inputs { name, service, slices: &slices, pods: &self.pods, site };
            for port in &service.ports {
                let plan = plans.iter().find(|plan| (plan.family, &plan.name) == (site.family, &port.name));
                ports.extend(self.report(&inputs, port, plan));
            }
        }
        Some(Explanation { service: name.to_string(), mode: "", problems: Vec::new(), ports })
    }

    fn report(&self, inputs: &Inputs, port: &ServicePort, plan: Option<&Port>) -> Option<PortReport> {
        let door = |frontend: Frontend| {
            let (goes_to, why) = match plan.filter(|plan| plan.frontends.contains(&frontend)) {
                Some(plan) => course(plan, frontend.kind),
                None => {
                    let owner = self.owner((frontend.address, port.protocol)).map(|claim| claim.service.to_string());
                    (Vec::new(), format!("the Service {} has this address", owner.unwrap_or_default()))
                }
            };
            Door { kind: format!("{:?}", frontend.kind), address: frontend.address, goes_to, why }
        };
        let frontends: Vec<_> = plan::frontends(inputs.service, port, inputs.site).into_iter().map(door).collect();
        let used = plan.map(|plan| plan.endpoints_in_use(inputs.site)).unwrap_or_default();
        let backend = |(address, one)| Backend::new(address, &one, &used, inputs.service.internal);
        (!frontends.is_empty()).then(|| PortReport {
            name: if port.name.is_empty() { port.port.to_string() } else { port.name.to_string() },
            protocol: port.protocol.name(),
            family: inputs.site.family.name(),
            endpoints: inputs.candidates(port).into_iter().map(backend).collect(),
            frontends,
        })
    }
}

fn course(plan: &Port, kind: Kind) -> (Vec<SocketAddr>, String) {
    let policy = if kind == Kind::ClusterIp { "internalTrafficPolicy" } else { "externalTrafficPolicy" };
    let (goes_to, mut why) = match plan.fate(kind) {
        Fate::Reject => (&[][..], "rejected, because no endpoint is ready".into()),
        Fate::Drop => (&[][..], format!("dropped, because {policy} is Local and this node has no ready endpoint")),
        Fate::Forward(scope) => (plan.endpoints_in(scope), format!("{policy} is {scope:?}")),
    };
    if plan.has_firewall(kind) {
        why += &format!("; only from {:?}", plan.allowed_sources());
    }
    if let Some(seconds) = plan.affinity_seconds {
        why += &format!("; a client keeps its endpoint for {seconds} s");
    }
    (goes_to.into(), why)
}

impl Backend {
    fn new(address: SocketAddr, one: &Candidate, used: &BTreeSet<SocketAddr>, internal: Scope) -> Self {
        let is_used = used.contains(&address);
        let in_slice = one.endpoint;
        let why = match (is_used, one.ready) {
            (true, false) => "terminating, and the last resort",
            (true, true) if address.ip() != in_slice.ip => "ready, at the pod's new address",
            (true, true) if !in_slice.ready => "ready, as this node knows before the EndpointSlice",
            (true, true) => "ready",
            (false, false) if in_slice.terminating => "terminating",
            (false, false) if in_slice.ready => "not ready, as this node knows before the EndpointSlice",
            (false, false) => "not ready",
            (false, true) if internal == Scope::Local && !one.is_local => "on another node, under a Local policy",
            (false, true) => "its topology hints are for another zone or node",
        };
        Self { address, node: in_slice.node.clone(), is_used, why }
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "Service {}, routed with {}", self.service, self.mode)?;
        self.problems.iter().try_for_each(|problem| writeln!(out, "The rules are behind: {problem}"))?;
        for PortReport { name, protocol, family, frontends, endpoints } in &self.ports {
            writeln!(out, "\nPort {name}, {protocol} over {family}")?;
            for Door { kind, address, goes_to, why } in frontends {
                writeln!(out, "  {kind} {address} goes to {} of {} endpoints: {why}", goes_to.len(), endpoints.len())?;
            }
            for Backend { address, node, is_used, why } in endpoints {
                let usage = if *is_used { "used" } else { "unused" };
                let node = node.as_deref().unwrap_or("no node");
                writeln!(out, "    {usage:6} {address} on {node}: {why}")?;
            }
        }
        Ok(())
    }
}
