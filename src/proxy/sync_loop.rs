//! The task that owns the Service rules. It applies its inputs to the model, and decides when to sync and when to check
//! the kernel for drift.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use keelet_config::Config;
use keelet_config::proxy::{Mode, ProxyConfig};
use keelet_host::blocking;
use keelet_host::machine::Machine;
use keelet_host::network::addresses;
use keelet_host::network::ip_family::IpFamily;
use keelet_model::{Node, host_ips_of};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};
use tracing::{debug_span, warn};

use super::conntrack::sysctls;
use super::error::ExplainError;
use super::family_syncer::{FamilySyncer, PreparedCheck};
use super::health::Health;
use super::health_check_node_ports::HealthCheckNodePorts;
use super::input::{Input, QUEUE_LENGTH, Update};
use super::metrics::METRICS;
use super::model::{Changes, EndpointSlice, Explanation, Model, NamespacedName, NodeFacts, ObservedNode};
use super::sync_reporter::SyncReporter;
use super::{ipvs, modes};
use crate::client::events::EventRecorder;
use crate::flow_control::TokenBucket;

/// Keeps a tiny `syncPeriod` from taking a whole CPU.
const MIN_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// Without a `minSyncPeriod`, this many writes may follow each other at once. A longer stream of changes is written at
/// kube-proxy's default period, because each write costs a process, or a validation of the whole table in the kernel.
const WRITE_BURST: u32 = 5;
const STEADY_WRITE_PERIOD: Duration = Duration::from_secs(1);

/// An informer whose first list the first sync waits for.
#[derive(Clone, Copy, PartialEq)]
enum Informer {
    Services,
    Slices,
    Node,
    ServiceCidrs,
}

/// Keeps the rules of all IP families in step with the cluster.
pub struct SyncLoop {
    config: Arc<ProxyConfig>,
    machine: Arc<Machine>,
    observed: ObservedNode,
    model: Model,
    /// One for each IP family of the kernel, in the order of the model's node facts.
    syncers: Vec<FamilySyncer>,
    reporter: SyncReporter,
    health_check_node_ports: HealthCheckNodePorts,
    /// The informers that have not listed yet. Nothing is written until this is empty, because a partial view would
    /// delete rules.
    unlisted: Vec<Informer>,
    /// Whether the node facts have to be computed again at the next sync.
    facts_are_stale: bool,
    /// Each write of changes takes a token.
    writes: TokenBucket,
    /// When the kernel is next checked for drift, which means changes that other programs have made to the rules.
    next_check: Instant,
    /// Whether the work that follows the first successful sync has been done.
    has_synced_once: bool,
}

impl SyncLoop {
    pub fn new(
        kubelet: &Config,
        config: Arc<ProxyConfig>,
        machine: Arc<Machine>,
        health: watch::Sender<Health>,
        events: EventRecorder,
    ) -> Self {
        let now = Instant::now();
        let period = config.mode_settings().sync_period;
        let syncer = |family| {
            let config = config.clone();
            let machine = machine.clone();
            FamilySyncer::new(family, period / 2, Box::new(move || modes::open(family, &config, &machine)))
        };
        let node_ips: Vec<IpAddr> = kubelet.options.node_ip.iter().copied().filter(|ip| !ip.is_unspecified()).collect();
        let first_family = node_ips.first().map_or(IpFamily::V4, |ip| IpFamily::of(*ip));
        let service_cidrs = (config.mode == Mode::Nftables).then_some(Informer::ServiceCidrs);
        let writes = match config.mode_settings().min_sync_period {
            Duration::ZERO => TokenBucket::new(STEADY_WRITE_PERIOD.min(period), WRITE_BURST, now),
            min_sync_period => TokenBucket::new(min_sync_period, 1, now),
        };
        Self {
            syncers: IpFamily::of_this_kernel().map(syncer).collect(),
            observed: ObservedNode { node_name: kubelet.node_name.clone(), node_ips, ..ObservedNode::default() },
            model: Model::default(),
            health_check_node_ports: HealthCheckNodePorts::new(health.subscribe(), events),
            reporter: SyncReporter::new(health, first_family, period),
            unlisted: [Informer::Services, Informer::Slices, Informer::Node].into_iter().chain(service_cidrs).collect(),
            facts_are_stale: true,
            writes,
            next_check: now + check_interval(&config),
            has_synced_once: false,
            config,
            machine,
        }
    }

    /// Runs the loop. Inputs that arrive during a sync wait in the queue, and are written together by the next one.
    pub async fn run(mut self, mut inputs: mpsc::Receiver<Input>) {
        let mut batch = Vec::new();
        let mut running_checks = FuturesUnordered::new();
        loop {
            let due = self.due();
            tokio::select! {
                1.. = inputs.recv_many(&mut batch, QUEUE_LENGTH) => {
                    std::mem::take(&mut batch).into_iter().for_each(|input| self.apply(input));
                }
                Some((index, differing)) = running_checks.next() => {
                    FamilySyncer::finish_check(&mut self.syncers[index], differing);
                }
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
                else => return,
            }
            let is_due = self.due().is_some_and(|due| due <= Instant::now());
            if is_due || self.has_changes() {
                self.reporter.record_queued();
            }
            if is_due {
                let span = debug_span!("sync", mode = self.config.mode.name());
                let checks;
                (self, checks) = blocking(move || {
                    let checks = span.in_scope(|| self.sync());
                    (self, checks)
                })
                .await;
                let run = |(index, check): (usize, PreparedCheck)| blocking(move || (index, check()));
                running_checks.extend(checks.into_iter().map(run));
            }
        }
    }

    fn has_changes(&self) -> bool {
        self.facts_are_stale || !self.model.is_up_to_date()
    }

    /// When the next sync should start. Returns `None` until all informers have listed.
    fn due(&self) -> Option<Instant> {
        let of_syncers = self.syncers.iter().filter_map(FamilySyncer::due);
        let next_write = self.has_changes().then(|| self.writes.next_token(Instant::now()));
        let soonest = of_syncers.chain([self.next_check]).chain(next_write).min();
        soonest.filter(|_| self.unlisted.is_empty())
    }

    fn apply(&mut self, input: Input) {
        match input {
            Input::Services(Update::Page(page)) => {
                METRICS.service_changes.add(page.objects.len());
                if page.is_last {
                    self.mark_listed(Informer::Services);
                }
                self.model.list_services(page);
            }
            Input::Services(Update::One(name, service)) => {
                METRICS.service_changes.add(1);
                self.model.set_service(name, service);
            }
            Input::Slices(Update::Page(page)) => {
                METRICS.endpoint_changes.add(page.objects.len());
                if page.is_last {
                    self.mark_listed(Informer::Slices);
                }
                self.model.list_slices(page);
            }
            Input::Slices(Update::One(name, slice)) => {
                METRICS.endpoint_changes.add(1);
                if let Some(EndpointSlice { family, last_change_trigger_time: Some(at), .. }) = &slice
                    && self.unlisted.is_empty()
                {
                    self.reporter.record_trigger_time(*family, *at);
                }
                self.model.set_slice(name, slice);
            }
            Input::Node(node) => {
                self.apply_node(node.map(|node| *node));
                self.mark_listed(Informer::Node);
            }
            Input::ServiceCidrs(service_cidrs) => {
                self.observed.service_cidrs = service_cidrs;
                self.facts_are_stale = true;
                self.mark_listed(Informer::ServiceCidrs);
            }
            Input::Pods(pods) => self.model.set_pods(pods),
            Input::Explain(name, reply) => drop(reply.send(self.explain(&name))),
        }
    }

    fn explain(&self, name: &NamespacedName) -> Result<Explanation, ExplainError> {
        if !self.unlisted.is_empty() {
            return Err(ExplainError::WaitingForLists);
        }
        let mut explanation = self.model.explain(name).ok_or_else(|| ExplainError::NotRouted(name.clone()))?;
        explanation.mode = self.config.mode.name();
        explanation.problems =
            self.syncers.iter().filter_map(|syncer| Some(syncer.failure.as_ref()?.problem.clone())).collect();
        Ok(explanation)
    }

    fn mark_listed(&mut self, informer: Informer) {
        self.unlisted.retain(|other| *other != informer);
    }

    fn apply_node(&mut self, node: Option<Node>) {
        self.reporter.record_node(node.as_ref());
        let Some(node) = node else { return };
        let ips = host_ips_of(&node.status.addresses);
        if !ips.is_empty() {
            self.observed.node_ips = ips;
        }
        self.observed.node = node;
        self.facts_are_stale |= self.node_facts() != self.model.node_facts();
    }

    fn node_facts(&self) -> Vec<NodeFacts> {
        self.syncers.iter().map(|syncer| NodeFacts::new(syncer.family, &self.config, &self.observed)).collect()
    }

    /// Writes what has changed. Returns the checks for drift that are due, each with its syncer's index. It blocks.
    fn sync(&mut self) -> Vec<(usize, PreparedCheck)> {
        let now = Instant::now();
        let is_check = self.next_check <= now;
        let refreshes_facts = self.facts_are_stale || is_check;
        self.facts_are_stale = false;
        // A drift check or a retry does not write changes before their turn. New node facts do, because
        // the plans must match them.
        let has_new_facts = refreshes_facts && self.refresh_node_facts();
        let writes_changes = has_new_facts || self.writes.next_token(now) <= now;
        let changes = if writes_changes { self.model.replan() } else { Changes::default() };
        if !(changes.old.is_empty() && changes.new.is_empty()) {
            self.writes.try_take(now);
        }

        for (syncer, facts) in self.syncers.iter_mut().zip(self.model.node_facts()) {
            syncer.sync(facts, &self.model, &changes);
            syncer.delete_stale_flows(facts);
        }
        if writes_changes {
            self.reporter.record_changes(&changes, &self.syncers);
        }
        let is_written = self.reporter.record_sync(&self.syncers, self.model.node_facts());
        let unwritten: Vec<_> =
            self.syncers.iter().filter(|syncer| syncer.failure.is_some()).map(|syncer| syncer.family).collect();
        let affects_health_checks = self.health_check_node_ports.record_changes(&changes, &unwritten);
        if affects_health_checks || refreshes_facts {
            self.health_check_node_ports.listen(self.model.node_facts());
        }
        if is_written && !self.has_synced_once {
            self.finish_first_sync();
        }
        if is_check {
            self.next_check = now + check_interval(&self.config);
        }
        let begin_check =
            |(index, syncer): (usize, &mut FamilySyncer)| Some((index, syncer.begin_check(&self.model, is_check)?));
        self.syncers.iter_mut().enumerate().filter_map(begin_check).collect()
    }

    /// Reads the machine's addresses and conntrack setting again. Returns whether the facts of any family have changed.
    fn refresh_node_facts(&mut self) -> bool {
        match addresses::except_on(ipvs::DEVICE) {
            Ok(ips) => self.observed.host_ips = ips,
            Err(error) => warn!(%error, "cannot list the node's addresses"),
        }
        self.observed.conntrack_is_liberal = self.config.mode == Mode::Iptables && sysctls::is_liberal();
        let node_facts = self.node_facts();
        let is_new = node_facts != self.model.node_facts();
        if is_new {
            self.model.set_node_facts(node_facts);
        }
        is_new
    }

    /// Tunes conntrack and removes the rules of other modes, which must stay until this mode's rules can carry the
    /// traffic.
    fn finish_first_sync(&mut self) {
        self.has_synced_once = true;
        sysctls::apply(&self.config.conntrack, self.machine.cpus);
        if let Err(error) = modes::remove_modes(Some(self.config.mode), &self.config) {
            warn!(%error, "cannot remove what another proxy mode has left; `keelet cleanup` tries again");
        }
    }
}

/// The time between two drift checks. The rest of `syncPeriod` is left for the repair.
fn check_interval(config: &ProxyConfig) -> Duration {
    config.mode_settings().sync_period.mul_f64(0.8).max(MIN_CHECK_INTERVAL)
}
