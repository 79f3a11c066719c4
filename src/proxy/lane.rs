//! Keeps the kernel's rules for one family in step with the model, through failures and others' meddling.

use std::io;
use std::time::Duration;

use keelet_host::network::ip_family::IpFamily;
use tokio::time::Instant;
use tracing::{info, warn};

use super::attempts::Attempts;
use super::backend::{Backend, Comparison};
use super::flows::Flows;
use super::metrics::METRICS;
use super::model::{Changes, Model, Port, Site};
use crate::flow_control::BackOff;

/// With more changed ports than this, comparing everything is the quicker way.
const MOST_PORTS_IN_AN_UPDATE: usize = 2000;

type Open = Box<dyn Fn() -> io::Result<Box<dyn Backend>> + Send>;

pub struct Lane {
    pub family: IpFamily,
    open: Open,
    backend: Option<Box<dyn Backend>>,
    /// The site for which the kernel holds what the model said last. `None` at first and after a failure.
    written_for: Option<Site>,
    flows: Flows,
    attempts: Attempts,
    back_off: BackOff,
    pub failure: Option<Failure>,
}

pub struct Failure {
    pub problem: String,
    pub retry_at: Instant,
}

impl Lane {
    pub fn new(family: IpFamily, longest_wait: Duration, open: Open) -> Self {
        let back_off = BackOff::new(Duration::from_millis(50).min(longest_wait), longest_wait);
        Self {
            family,
            open,
            backend: None,
            written_for: None,
            flows: Flows::default(),
            attempts: Attempts::default(),
            back_off,
            failure: None,
        }
    }

    /// `is_check` asks to look for damage too.
    pub fn sync(&mut self, site: &Site, model: &Model, changes: &Changes, is_check: bool) {
        let family = self.family;
        let [old, new] =
            [&changes.old, &changes.new].map(|ports| Vec::from_iter(ports.iter().filter(|port| port.family == family)));
        self.flows.note(&old, &new);
        self.attempts.note(&old, &new);
        if self.failure.as_ref().is_none_or(|failure| failure.retry_at <= Instant::now()) {
            let outcome = self.write(site, model, (&old, &new), is_check);
            self.record(outcome);
        }
    }

    pub fn clear_stale_flows(&mut self, site: &Site) {
        self.flows.clear_stale(site, self.failure.is_none());
        if self.failure.is_none() {
            self.attempts.clear_stale(site);
        }
    }

    /// When there is work to do although nothing changes.
    pub fn due(&self) -> Option<Instant> {
        self.failure.as_ref().map(|failure| failure.retry_at).or_else(|| self.attempts.due())
    }

    fn write(
        &mut self,
        site: &Site,
        model: &Model,
        (old, new): (&[&Port], &[&Port]),
        is_check: bool,
    ) -> io::Result<()> {
        let family = self.family.name();
        let started = std::time::Instant::now();
        let written_for = self.written_for.take();
        let backend = match &mut self.backend {
            Some(backend) => backend,
            closed => closed.insert((self.open)()?),
        };
        let is_in_step = written_for.as_ref() == Some(site) && old.len() + new.len() <= MOST_PORTS_IN_AN_UPDATE;
        if is_in_step && !(old.is_empty() && new.is_empty()) {
            backend.update(site, old, new)?;
            METRICS.observe_sync(&METRICS.partial_sync, family, started);
        }
        if !is_in_step || (is_check && !backend.is_known_intact()) {
            let ports = model.ports(self.family);
            let Comparison { has_written, udp_frontends } = backend.reconcile(site, &ports)?;
            METRICS.observe_sync(&METRICS.full_sync, family, started);
            if has_written || !is_in_step {
                // While rules were missing, flows may have gone astray.
                self.flows.note_former(udp_frontends);
                self.flows.note(&[], &ports);
                self.attempts.note(&[], &ports);
                info!(family, ports = ports.len(), has_written, took = ?started.elapsed(), "compared the Service rules with the kernel");
            }
            drop(ports);
            keelet_host::process::release_free_memory();
        }
        self.written_for = Some(site.clone());
        Ok(())
    }

    fn record(&mut self, outcome: io::Result<()>) {
        let family = self.family.name();
        let before = self.failure.take();
        match outcome.map_err(|error| error.to_string()) {
            Ok(()) => self.back_off.reset(),
            Err(problem) => {
                if before.is_none_or(|before| before.problem != problem) {
                    warn!(family, problem, "cannot write the Service rules; trying again");
                }
                self.failure = Some(Failure { problem, retry_at: Instant::now() + self.back_off.step() });
            }
        }
    }
}
