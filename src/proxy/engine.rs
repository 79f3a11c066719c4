//! The one owner of the rules. It takes inputs into the model, and decides when to write and when to look for damage.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use keelet_config::Config;
use keelet_config::proxy::{Mode, ProxyConfig};
use keelet_host::blocking;
use keelet_host::machine::Machine;
use keelet_host::network::addresses;
use keelet_host::network::ip_family::IpFamily;
use keelet_model::{Node, ips_among};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};
use tracing::warn;

use super::feeds::{Input, Update};
use super::health::Health;
use super::health_ports::HealthPorts;
use super::lane::Lane;
use super::metrics::METRICS;
use super::model::{Changes, Explanation, Model, Name, Site, Slice, Surroundings};
use super::progress::Reporter;
use super::{backend, conntrack, ipvs};
use crate::client::events::EventRecorder;

/// The share of `syncPeriod` between two checks. The rest is for the repair.
const CHECK_INTERVAL: f64 = 0.8;

#[derive(Clone, Copy, PartialEq)]
enum List {
    Services,
    Slices,
    Node,
    ServiceCidrs,
}

pub struct Engine {
    config: Arc<ProxyConfig>,
    machine: Arc<Machine>,
    seen: Surroundings,
    model: Model,
    lanes: Vec<Lane>,
    reporter: Reporter,
    health_ports: HealthPorts,
    /// Nothing is written until each of these has been listed.
    unlisted: Vec<List>,
    sites_are_stale: bool,
    next_write: Instant,
    next_check: Instant,
    has_taken_over: bool,
}

impl Engine {
    pub fn new(
        agent: &Config,
        config: Arc<ProxyConfig>,
        machine: Arc<Machine>,
        health: watch::Sender<Health>,
        events: EventRecorder,
    ) -> Self {
        let now = Instant::now();
        let period = config.of_mode().sync_period;
        let lane = |family| {
            let config = config.clone();
            let machine = machine.clone();
            Lane::new(family, period / 2, Box::new(move || backend::open(family, &config, &machine)))
        };
        let node_ips: Vec<IpAddr> = agent.options.node_ip.iter().copied().filter(|ip| !ip.is_unspecified()).collect();
        let first_family = node_ips.first().map_or(IpFamily::V4, |ip| IpFamily::of(*ip));
        let ranges = (config.mode == Mode::Nftables).then_some(List::ServiceCidrs);
        Self {
            lanes: IpFamily::of_this_kernel().map(lane).collect(),
            seen: Surroundings { node_name: agent.node_name.clone(), node_ips, ..Surroundings::default() },
            model: Model::default(),
            health_ports: HealthPorts::new(health.subscribe(), events),
            reporter: Reporter::new(health, first_family, period),
            unlisted: [List::Services, List::Slices, List::Node].into_iter().chain(ranges).collect(),
            sites_are_stale: true,
            next_write: now,
            next_check: now,
            has_taken_over: false,
            config,
            machine,
        }
    }

    /// Inputs that arrive during a write queue up, and share the next.
    pub async fn run(mut self, mut inputs: mpsc::Receiver<Input>) {
        let mut batch = Vec::new();
        loop {
            let due = self.due();
            tokio::select! {
                1.. = inputs.recv_many(&mut batch, super::QUEUE) => std::mem::take(&mut batch).into_iter().for_each(|input| self.take(input)),
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
                else => return,
            }
            let is_due = self.due().is_some_and(|due| due <= Instant::now());
            if is_due || self.has_changes() {
                self.reporter.work_is_waiting();
            }
            if is_due {
                self = blocking(move || self.sync()).await;
            }
        }
    }

    fn has_changes(&self) -> bool {
        self.sites_are_stale || !self.model.is_settled()
    }

    fn due(&self) -> Option<Instant> {
        let of_lanes = self.lanes.iter().filter_map(Lane::due);
        let soonest = of_lanes.chain([self.next_check]).chain(self.has_changes().then_some(self.next_write)).min();
        soonest.filter(|_| self.unlisted.is_empty())
    }

    fn take(&mut self, input: Input) {
        match input {
            Input::Services(Update::All(all)) => {
                METRICS.service_changes.add(all.len());
                self.model.set_services(all);
                self.has_listed(List::Services);
            }
            Input::Services(Update::One(name, service)) => {
                METRICS.service_changes.add(1);
                self.model.set_service(name, service);
            }
            Input::Slices(Update::All(all)) => {
                METRICS.endpoint_changes.add(all.len());
                self.model.set_slices(all);
                self.has_listed(List::Slices);
            }
            Input::Slices(Update::One(name, slice)) => {
                METRICS.endpoint_changes.add(1);
                if let Some(Slice { family, triggered: Some(at), .. }) = &slice
                    && self.unlisted.is_empty()
                {
                    self.reporter.saw_trigger(*family, *at);
                }
                self.model.set_slice(name, slice);
            }
            Input::Node(node) => {
                self.take_node(node.map(|node| *node));
                self.has_listed(List::Node);
            }
            Input::ServiceCidrs(ranges) => {
                self.seen.service_cidrs = ranges;
                self.sites_are_stale = true;
                self.has_listed(List::ServiceCidrs);
            }
            Input::Pods(pods) => self.model.set_pods(pods),
            Input::Question(name, asker) => drop(asker.send(self.explain(&name))),
        }
    }

    fn explain(&self, name: &Name) -> Result<Explanation, String> {
        if !self.unlisted.is_empty() {
            return Err("the proxier has written nothing, because it waits for the API server's lists".into());
        }
        let mut explanation = self.model.explain(name).ok_or_else(|| {
            format!("the Service {name} is not routed: it does not exist, has no cluster IP, is another proxier's, or is malformed")
        })?;
        explanation.mode = self.config.mode.name();
        explanation.problems =
            self.lanes.iter().filter_map(|lane| Some(lane.failure.as_ref()?.problem.clone())).collect();
        Ok(explanation)
    }

    fn has_listed(&mut self, list: List) {
        self.unlisted.retain(|other| *other != list);
    }

    fn take_node(&mut self, node: Option<Node>) {
        self.reporter.saw_node(node.as_ref());
        let Some(node) = node else { return };
        let ips = ips_among(&node.status.addresses);
        if !ips.is_empty() {
            self.seen.node_ips = ips;
        }
        self.seen.node = node;
        self.sites_are_stale |= self.sites() != self.model.sites();
    }

    fn sites(&self) -> Vec<Site> {
        self.lanes.iter().map(|lane| Site::new(lane.family, &self.config, &self.seen)).collect()
    }

    fn sync(mut self) -> Self {
        let now = Instant::now();
        let settings = self.config.of_mode();
        let is_check = self.next_check <= now;
        let is_surveyed = std::mem::take(&mut self.sites_are_stale) || is_check;
        // A check or a retry is no reason to write changes early. New sites are, since the plans must match them.
        let has_new_sites = is_surveyed && self.survey();
        let takes_changes = has_new_sites || self.next_write <= now;
        let changes = if takes_changes { self.model.settle() } else { Changes::default() };
        if !(changes.old.is_empty() && changes.new.is_empty()) {
            self.next_write = now + settings.min_sync_period;
        }

        for (lane, site) in self.lanes.iter_mut().zip(self.model.sites()) {
            lane.sync(site, &self.model, &changes, is_check);
            lane.clear_stale_flows(site);
        }
        if takes_changes {
            self.reporter.took(&changes, &self.lanes);
        }
        let is_written = self.reporter.synced(&self.lanes, self.model.sites());
        let unwritten: Vec<_> =
            self.lanes.iter().filter(|lane| lane.failure.is_some()).map(|lane| lane.family).collect();
        if self.health_ports.note(&changes, &unwritten) || is_surveyed {
            self.health_ports.listen(self.model.sites());
        }
        if is_written && !self.has_taken_over {
            self.take_over();
        }
        if is_check {
            // However long the check took, changes get their share of the time.
            self.next_check = (now + settings.sync_period.mul_f64(CHECK_INTERVAL))
                .max(Instant::now() + now.elapsed().min(Duration::from_secs(1)));
        }
        self
    }

    /// Looks at the machine again. Returns whether any site has changed.
    fn survey(&mut self) -> bool {
        match addresses::except_on(ipvs::DEVICE) {
            Ok(ips) => self.seen.host_ips = ips,
            Err(error) => warn!(%error, "cannot list the node's addresses"),
        }
        self.seen.conntrack_is_liberal = self.config.mode == Mode::Iptables && conntrack::is_liberal();
        let sites = self.sites();
        let is_new = sites != self.model.sites();
        if is_new {
            self.model.set_sites(sites);
        }
        is_new
    }

    /// The old mode's rules go only once ours can carry the traffic.
    fn take_over(&mut self) {
        self.has_taken_over = true;
        conntrack::tune(&self.config.conntrack, self.machine.cpus);
        if let Err(error) = backend::remove_modes(Some(self.config.mode), &self.config) {
            warn!(%error, "cannot remove what another proxy mode has left; `keelet cleanup` tries again");
        }
    }
}
