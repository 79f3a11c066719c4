//! Keeps the kernel's rules for one IP family in step with the model, despite failed writes and other programs'
//! changes.

use std::io;
use std::time::Duration;

use keelet_host::network::ip_family::IpFamily;
use tokio::time::Instant;
use tracing::info;

use super::backend::{Backend, FullSyncOutcome, KernelObjects};
use super::conntrack::tcp::TcpCleaner;
use super::conntrack::udp::UdpCleaner;
use super::drift::{DriftDetector, Finding};
use super::metrics::METRICS;
use super::model::{Changes, Model, NodeFacts, PortPlan};
use crate::flow_control::BackOff;
use crate::problems::Problem;

/// With more changed ports than this, a full sync is quicker than a partial one.
const MAX_PORTS_IN_PARTIAL_SYNC: usize = 2000;

/// Opens the back end. It is called at each sync until it succeeds.
type OpenBackend = Box<dyn Fn() -> io::Result<Box<dyn Backend>> + Send>;

/// A check for drift, ready to run on any thread that may block. Its result goes to [`FamilySyncer::finish_check`].
pub type PreparedCheck = Box<dyn FnOnce() -> io::Result<KernelObjects> + Send>;

/// Chooses between a partial and a full sync for one family, and retries after a failure.
pub struct FamilySyncer {
    pub family: IpFamily,
    open: OpenBackend,
    backend: Option<Box<dyn Backend>>,
    /// The node facts with which the last sync succeeded. It is `None` at the start, after a failure and after
    /// damage, which forces a full sync.
    synced_facts: Option<NodeFacts>,
    drift: DriftDetector,
    /// Whether a check is due outside the regular ones.
    has_suspicion: bool,
    udp_cleaner: UdpCleaner,
    tcp_cleaner: TcpCleaner,
    back_off: BackOff,
    pub failure: Option<Failure>,
}

/// Why the last sync failed, and when the next attempt is due.
pub struct Failure {
    pub problem: String,
    pub retry_at: Instant,
}

impl FamilySyncer {
    /// `max_back_off` limits the wait between retries.
    pub fn new(family: IpFamily, max_back_off: Duration, open: OpenBackend) -> Self {
        let back_off = BackOff::new(Duration::from_millis(50).min(max_back_off), max_back_off);
        Self {
            family,
            open,
            backend: None,
            synced_facts: None,
            drift: DriftDetector::default(),
            has_suspicion: false,
            udp_cleaner: UdpCleaner::default(),
            tcp_cleaner: TcpCleaner::default(),
            back_off,
            failure: None,
        }
    }

    /// Writes the changes, unless it is backing off after a failure.
    pub fn sync(&mut self, facts: &NodeFacts, model: &Model, changes: &Changes) {
        let family = self.family;
        let old: Vec<_> = changes.old.iter().filter(|port| port.family == family).collect();
        let new: Vec<_> = changes.new.iter().filter(|port| port.family == family).collect();
        self.udp_cleaner.record_changes(&old, &new);
        self.tcp_cleaner.record_changes(&old, &new);
        if self.failure.as_ref().is_none_or(|failure| failure.retry_at <= Instant::now()) {
            let outcome = self.write(facts, model, &old, &new);
            self.record_outcome(outcome);
        }
    }

    /// Returns a check if one is due and can find something. Call it when `model`'s plans have been synced.
    pub fn begin_check(&mut self, model: &Model, is_regular: bool) -> Option<PreparedCheck> {
        let is_due = std::mem::take(&mut self.has_suspicion) || is_regular;
        let facts = self.synced_facts.as_ref().filter(|_| is_due && !self.drift.is_checking())?.clone();
        let backend = self.backend.as_mut()?;
        if let Err(error) = backend.delete_drained() {
            self.repair(&error.to_string());
            return None;
        }
        if backend.is_known_in_sync() && !self.drift.has_suspects() {
            return None;
        }
        let check = backend.drift_check();
        let plans = model.snapshot();
        self.drift.begin_check();
        Some(Box::new(move || {
            let started = std::time::Instant::now();
            let ports = plans.iter().flat_map(|ports| ports.iter()).filter(|port| port.family == facts.family);
            let differing = check(&facts, &ports.collect::<Vec<_>>());
            METRICS.observe_sync(&METRICS.full_sync, facts.family.name(), started);
            keelet_host::process::release_free_memory();
            differing
        }))
    }

    pub fn finish_check(&mut self, differing: io::Result<KernelObjects>) {
        match self.drift.finish_check(differing) {
            Finding::None => {}
            Finding::Suspicion => self.has_suspicion = true,
            Finding::Damage(found) => self.repair(&found),
        }
    }

    fn repair(&mut self, found: &str) {
        info!(family = self.family.name(), found, "the kernel's Service rules are not as they should be");
        self.synced_facts = None;
    }

    /// Deletes the conntrack entries that recent changes have made stale.
    pub fn delete_stale_flows(&mut self, facts: &NodeFacts) {
        self.udp_cleaner.delete_stale(facts, self.failure.is_none());
        if self.failure.is_none() {
            self.tcp_cleaner.delete_stale(facts);
        }
    }

    /// When a retry, a repair, a second check or a conntrack cleanup is due even if nothing changes.
    pub fn due(&self) -> Option<Instant> {
        match &self.failure {
            Some(failure) => Some(failure.retry_at),
            None if self.synced_facts.is_none() || self.has_suspicion => Some(Instant::now()),
            None => self.tcp_cleaner.due(),
        }
    }

    fn write(&mut self, facts: &NodeFacts, model: &Model, old: &[&PortPlan], new: &[&PortPlan]) -> io::Result<()> {
        let family = self.family.name();
        let started = std::time::Instant::now();
        let synced_facts = self.synced_facts.take();
        let backend = match &mut self.backend {
            Some(backend) => backend,
            closed => closed.insert((self.open)()?),
        };
        let is_partial = synced_facts.as_ref() == Some(facts) && old.len() + new.len() <= MAX_PORTS_IN_PARTIAL_SYNC;
        if is_partial && !(old.is_empty() && new.is_empty()) {
            self.drift.record_partial_sync(backend.partial_sync(facts, old, new)?);
            METRICS.observe_sync(&METRICS.partial_sync, family, started);
        }
        if !is_partial {
            self.drift.record_full_sync();
            let ports = model.ports(self.family);
            let FullSyncOutcome { has_written, udp_frontends } = backend.full_sync(facts, &ports)?;
            METRICS.observe_sync(&METRICS.full_sync, family, started);
            // While rules were missing or wrong, flows may have been translated wrongly or not at all.
            self.udp_cleaner.record_former_frontends(udp_frontends);
            self.udp_cleaner.record_changes(&[], &ports);
            self.tcp_cleaner.record_changes(&[], &ports);
            info!(family, ports = ports.len(), has_written, took = ?started.elapsed(), "compared the Service rules with the kernel");
            drop(ports);
            keelet_host::process::release_free_memory();
        }
        self.synced_facts = Some(facts.clone());
        Ok(())
    }

    fn record_outcome(&mut self, outcome: io::Result<()>) {
        let family = self.family.name();
        Problem::ServiceRulesNotWritten.set(family, outcome.as_ref().err());
        if outcome.is_ok() {
            self.back_off.reset();
        }
        self.failure = outcome
            .err()
            .map(|error| Failure { problem: error.to_string(), retry_at: Instant::now() + self.back_off.step() });
    }
}
