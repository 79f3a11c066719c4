//! The one owner of the rules. It takes inputs into the model, and decides when to write and when to look for damage.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};
use tracing::warn;

use super::feeds::{Input, Update};
use super::health::{Health, Progress};
use super::health_ports::HealthPorts;
use super::lane::Lane;
use super::metrics::METRICS;
use super::model::{Changes, Fate, Kind, Model, Port, Site, Surroundings};
use super::{backend, conntrack, ipvs};
use crate::cluster::model::{Node, ips_among};
use crate::config::Config;
use crate::config::proxy::{Mode, ProxyConfig};
use crate::host::family::Family;
use crate::host::machine::Machine;
use crate::host::{addresses, blocking};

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
    health: watch::Sender<Health>,
    health_ports: HealthPorts,
    /// Nothing is written until each of these has been listed.
    unlisted: Vec<List>,
    sites_are_stale: bool,
    /// When the changes that wait for their rules happened.
    triggers: Vec<(Family, Timestamp)>,
    next_write: Instant,
    next_check: Instant,
    has_taken_over: bool,
}

impl Engine {
    pub fn new(agent: &Config, config: Arc<ProxyConfig>, machine: Arc<Machine>, health: watch::Sender<Health>) -> Self {
        let (now, period) = (Instant::now(), config.of_mode().sync_period);
        let lane = |family| {
            let (config, machine) = (config.clone(), machine.clone());
            Lane::new(family, period / 2, Box::new(move || backend::open(family, &config, &machine)))
        };
        let node_ips: Vec<IpAddr> = agent.options.node_ip.iter().copied().filter(|ip| !ip.is_unspecified()).collect();
        let first_family = node_ips.first().map_or(Family::V4, |ip| Family::of(*ip));
        let families = [(first_family, Progress { updated: None, waiting_since: Some(now) })].into();
        health.send_replace(Health { patience: period * 2, families, node_is_eligible: false });
        METRICS.without_local_endpoints.reset();
        let ranges = (config.mode == Mode::Nftables).then_some(List::ServiceCidrs);
        Self {
            lanes: Family::of_this_kernel().map(lane).collect(),
            seen: Surroundings { node_name: agent.node_name.clone(), node_ips, ..Surroundings::default() },
            model: Model::default(),
            health_ports: HealthPorts::new(health.subscribe()),
            unlisted: [List::Services, List::Slices, List::Node].into_iter().chain(ranges).collect(),
            sites_are_stale: true,
            triggers: Vec::new(),
            next_write: now,
            next_check: now,
            has_taken_over: false,
            config,
            machine,
            health,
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
            if self.has_changes() {
                self.note_waiting();
            }
            if self.due().is_some_and(|due| due <= Instant::now()) {
                self = blocking(move || self.sync()).await;
            }
        }
    }

    fn has_changes(&self) -> bool {
        self.sites_are_stale || !self.model.is_settled()
    }

    fn due(&self) -> Option<Instant> {
        let retries = self.lanes.iter().filter_map(|lane| Some(lane.failure.as_ref()?.retry_at));
        let soonest = retries.chain([self.next_check]).chain(self.has_changes().then_some(self.next_write)).min();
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
                self.triggers.extend(slice.as_ref().and_then(|slice| Some((slice.family, slice.triggered?))));
                self.model.set_slice(name, slice);
            }
            Input::Node(node) => {
                self.take_node(node.map(|node| *node));
                self.has_listed(List::Node);
            }
            Input::ServiceCidrs(ranges) => {
                (self.seen.service_cidrs, self.sites_are_stale) = (ranges, true);
                self.has_listed(List::ServiceCidrs);
            }
            Input::Pods(readiness) => self.model.set_pods(readiness),
        }
    }

    fn has_listed(&mut self, list: List) {
        self.unlisted.retain(|other| *other != list);
    }

    fn take_node(&mut self, node: Option<Node>) {
        let is_leaving = |node: &Node| {
            let is_tainted = node.spec.taints.iter().any(|taint| taint.key == "ToBeDeletedByClusterAutoscaler");
            is_tainted || node.meta.deletion_timestamp.is_some()
        };
        self.health.send_modify(|health| health.node_is_eligible = node.as_ref().is_some_and(|node| !is_leaving(node)));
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

    fn note_waiting(&self) {
        self.health.send_modify(|health| {
            for (family, progress) in &mut health.families {
                progress.waiting_since.get_or_insert_with(Instant::now);
                METRICS.last_queued.with_label_values(&[family.name()]).set(seconds_since(Timestamp::UNIX_EPOCH));
            }
        });
    }

    fn sync(mut self) -> Self {
        let (now, settings) = (Instant::now(), self.config.of_mode());
        let is_check = self.next_check <= now;
        self.next_write = now + settings.min_sync_period;
        let is_surveyed = std::mem::take(&mut self.sites_are_stale) || is_check;
        if is_surveyed {
            self.survey();
        }

        let changes = self.model.settle();
        for (lane, site) in self.lanes.iter_mut().zip(self.model.sites()) {
            lane.sync(site, &self.model, &changes, is_check);
            lane.clear_stale_flows(site);
        }
        let is_written = self.report(&changes);
        if self.health_ports.note(&changes) || is_surveyed {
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

    fn survey(&mut self) {
        match addresses::except_on(ipvs::DEVICE) {
            Ok(ips) => self.seen.host_ips = ips,
            Err(error) => warn!(%error, "cannot list the node's addresses"),
        }
        self.seen.conntrack_is_liberal = self.config.mode == Mode::Iptables && conntrack::is_liberal();
        let sites = self.sites();
        if sites != self.model.sites() {
            self.model.set_sites(sites);
        }
    }

    /// The old mode's rules go only once ours can carry the traffic.
    fn take_over(&mut self) {
        self.has_taken_over = true;
        conntrack::tune(&self.config.conntrack, self.machine.cpus);
        if let Err(error) = backend::remove_modes(Some(self.config.mode), &self.config) {
            warn!(%error, "cannot remove what another proxy mode has left; `keelet cleanup` tries again");
        }
    }

    /// Updates health and metrics. Returns whether every family that the node has an address in is written.
    fn report(&mut self, changes: &Changes) -> bool {
        METRICS.service_changes.settle();
        METRICS.endpoint_changes.settle();
        for (ports, step) in [(&changes.old, -1.0), (&changes.new, 1.0)] {
            ports.iter().for_each(|port| count_if_dropping(port, step));
        }

        let has_no_address = self.model.sites().iter().all(|site| site.node_ip.is_none());
        let matters = |site: &Site| site.node_ip.is_some() || (has_no_address && site.family == Family::V4);
        let mut families = self.health.borrow().families.clone();
        for (lane, site) in self.lanes.iter().zip(self.model.sites()) {
            let (label, progress) = ([lane.family.name()], families.entry(lane.family).or_default());
            if lane.failure.is_some() {
                progress.waiting_since.get_or_insert_with(Instant::now);
            } else {
                *progress = Progress { updated: Some(Timestamp::now()), waiting_since: None };
                METRICS.last_sync.with_label_values(&label).set(seconds_since(Timestamp::UNIX_EPOCH));
                for (_, triggered) in self.triggers.iter().filter(|(family, _)| *family == lane.family) {
                    METRICS.programming.with_label_values(&label).observe(seconds_since(*triggered).max(0.0));
                }
            }
            if !matters(site) {
                families.remove(&lane.family);
            }
        }
        self.triggers = Vec::new();
        let is_written = families.values().all(|progress| progress.waiting_since.is_none());
        self.health.send_modify(|health| health.families = families);
        is_written
    }
}

fn count_if_dropping(port: &Port, step: f64) {
    for (policy, kind, applies) in
        [("internal", Kind::ClusterIp, true), ("external", Kind::NodePort, port.is_external())]
    {
        let step = if applies && port.fate(kind) == Fate::Drop { step } else { 0.0 };
        METRICS.without_local_endpoints.with_label_values(&[policy, port.family.name()]).add(step);
    }
}

fn seconds_since(then: Timestamp) -> f64 {
    Timestamp::now().duration_since(then).as_secs_f64()
}
