//! Describes where one Service's traffic goes, and why, for `keelet explain`.

use std::collections::BTreeSet;
use std::fmt;
use std::net::SocketAddr;

use serde::Serialize;

use super::objects::ServicePort;
use super::planner::{Candidate, Planner, frontends};
use super::{Action, Frontend, FrontendKind, Model, NamespacedName, PortPlan, TrafficPolicy};

/// The report on one Service. Its field names are the keys of the JSON output.
#[derive(Serialize)]
pub struct Explanation {
    service: String,
    pub mode: &'static str,
    /// The errors of failed syncs, because of which the kernel may not yet do what the report says.
    pub problems: Vec<String>,
    ports: Vec<PortReport>,
}

#[derive(Serialize)]
struct PortReport {
    name: String,
    protocol: &'static str,
    family: &'static str,
    frontends: Vec<FrontendReport>,
    endpoints: Vec<EndpointReport>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct FrontendReport {
    kind: String,
    address: SocketAddr,
    goes_to: Vec<SocketAddr>,
    why: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct EndpointReport {
    address: SocketAddr,
    node: Option<Box<str>>,
    is_used: bool,
    why: &'static str,
}

impl Model {
    /// Returns `None` for a Service that is not routed.
    pub fn explain(&self, name: &NamespacedName) -> Option<Explanation> {
        let service = self.services.get(name)?;
        let slices = self.slices_of(name).collect::<Vec<_>>();
        let plans = self.plan(name);
        let mut ports = Vec::new();
        for facts in &self.node_facts {
            let planner = Planner { name, service, slices: &slices, pods: &self.pods, facts };
            for port in &service.ports {
                let plan = plans.iter().find(|plan| (plan.family, &plan.name) == (facts.family, &port.name));
                ports.extend(self.report(&planner, port, plan));
            }
        }
        Some(Explanation { service: name.to_string(), mode: "", problems: Vec::new(), ports })
    }

    fn report(&self, planner: &Planner, port: &ServicePort, plan: Option<&PortPlan>) -> Option<PortReport> {
        let report_frontend = |frontend: Frontend| {
            let (goes_to, why) = match plan.filter(|plan| plan.frontends.contains(&frontend)) {
                Some(plan) => describe_action(plan, frontend.kind),
                None => {
                    let owner =
                        self.owner((frontend.address, port.protocol)).map(|request| request.service.to_string());
                    (Vec::new(), format!("the Service {} has this address", owner.unwrap_or_default()))
                }
            };
            FrontendReport { kind: format!("{:?}", frontend.kind), address: frontend.address, goes_to, why }
        };
        let frontends: Vec<_> =
            frontends(planner.service, port, planner.facts).into_iter().map(report_frontend).collect();
        let used = plan.map(|plan| plan.endpoints_in_use(planner.facts)).unwrap_or_default();
        let report_endpoint =
            |(address, one)| EndpointReport::new(address, &one, &used, planner.service.internal_policy);
        (!frontends.is_empty()).then(|| PortReport {
            name: if port.name.is_empty() { port.port.to_string() } else { port.name.to_string() },
            protocol: port.protocol.name(),
            family: planner.facts.family.name(),
            endpoints: planner.candidates(port).into_iter().map(report_endpoint).collect(),
            frontends,
        })
    }
}

/// The endpoints that a frontend forwards to, and the reason in words.
fn describe_action(plan: &PortPlan, kind: FrontendKind) -> (Vec<SocketAddr>, String) {
    let field = if kind == FrontendKind::ClusterIp { "internalTrafficPolicy" } else { "externalTrafficPolicy" };
    let (goes_to, mut why) = match plan.action(kind) {
        Action::Reject => (&[][..], "rejected, because no endpoint is ready".into()),
        Action::Drop => (&[][..], format!("dropped, because {field} is Local and this node has no ready endpoint")),
        Action::Forward(policy) => (plan.endpoints_in(policy), format!("{field} is {policy:?}")),
    };
    if plan.has_firewall(kind) {
        why += &format!("; only from {:?}", plan.allowed_sources());
    }
    if let Some(seconds) = plan.affinity_seconds {
        why += &format!("; a client keeps its endpoint for {seconds} s");
    }
    (goes_to.into(), why)
}

impl EndpointReport {
    fn new(address: SocketAddr, one: &Candidate, used: &BTreeSet<SocketAddr>, internal: TrafficPolicy) -> Self {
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
            (false, true) if internal == TrafficPolicy::Local && !one.is_local => {
                "on another node, under a Local policy"
            }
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
            for FrontendReport { kind, address, goes_to, why } in frontends {
                writeln!(out, "  {kind} {address} goes to {} of {} endpoints: {why}", goes_to.len(), endpoints.len())?;
            }
            for EndpointReport { address, node, is_used, why } in endpoints {
                let usage = if *is_used { "used" } else { "unused" };
                let node = node.as_deref().unwrap_or("no node");
                writeln!(out, "    {usage:6} {address} on {node}: {why}")?;
            }
        }
        Ok(())
    }
}
