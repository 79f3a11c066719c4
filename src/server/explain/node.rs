//! The node, its configuration, and every pod that is stuck.

use std::fmt;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use keelet_config::VERSION;
use serde::Serialize;
use tokio::time::Instant;

use super::{Explainer, text};
use crate::client::contact::{Contact, Outage};
use crate::client::events::timeline::{Entry, Wait};
use crate::pod::PodSnapshot;

/// A wait without a known cause counts from this age on.
const STUCK_AFTER: SignedDuration = SignedDuration::from_secs(5);

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    node: String,
    version: &'static str,
    configuration: Configuration,
    is_standalone: bool,
    api_outage: Option<Outage>,
    runtime: Option<String>,
    /// What is wrong with the runtime, the pod network or the node's resources.
    problems: Vec<String>,
    proxier_problem: Option<String>,
    pods: usize,
    stuck: Vec<Stuck>,
    waiting_for: Vec<Wait>,
    history: Vec<Entry>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Configuration {
    origin: String,
    is_on_trial: bool,
    offline_start: bool,
    warnings: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Stuck {
    pod: String,
    uid: String,
    waiting_for: Vec<Wait>,
}

impl Report {
    pub fn new(node: &Explainer) -> Self {
        let config = &node.config;
        let timeline = node.events.timeline();
        let pods = node.pods.with_leftovers();
        let mut runtime = None;
        let mut problems = Vec::new();
        if let Some((runtime_health, facts)) = node.runtime_and_node.get() {
            let health = runtime_health.borrow().clone();
            runtime = Some(format!("{} {}", health.name, health.version));
            problems.extend(health.runtime_problem.into_iter().chain(health.network_problem));
            problems.extend(facts.borrow().pressures.iter().map(ToString::to_string));
        }
        let is_behind = !node.proxier_health.borrow().takes_traffic(Instant::now());
        Self {
            node: config.node_name.clone(),
            version: VERSION,
            configuration: Configuration {
                origin: node.origin.clone(),
                is_on_trial: !Arc::ptr_eq(config, &node.last_known_good.borrow()),
                offline_start: config.options.offline_start,
                warnings: config.warnings.clone(),
            },
            is_standalone: node.api.is_standalone(),
            api_outage: node.api.contact().and_then(Contact::outage),
            runtime,
            problems,
            proxier_problem: node.proxier.problem().or(is_behind.then(|| "its rules are behind".into())),
            pods: pods.len(),
            stuck: pods.iter().filter_map(Stuck::among).collect(),
            waiting_for: timeline.waits.into_values().collect(),
            history: timeline.history.into(),
        }
    }
}

impl Stuck {
    fn among(listing: &PodSnapshot) -> Option<Self> {
        let counts = |wait: &Wait| wait.cause.is_some() || Timestamp::now().duration_since(wait.since) >= STUCK_AFTER;
        let waiting_for: Vec<_> = listing.events().timeline().waits.into_values().filter(counts).collect();
        let pod = listing.pod.to_string();
        let uid = listing.pod.meta.uid.clone();
        (!waiting_for.is_empty()).then_some(Self { pod, uid, waiting_for })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Configuration { origin, is_on_trial, offline_start, warnings } = &self.configuration;
        let trial = if *is_on_trial { ", on trial" } else { "" };
        let offline = if *offline_start { ", with --offline-start" } else { "" };
        let api = match &self.api_outage {
            Some(Outage { since, cause }) => format!("unreachable for {}: {cause}", text::age(*since)),
            None => if self.is_standalone { "none, without --kubeconfig" } else { "answers" }.into(),
        };
        writeln!(out, "Node {}, {}", self.node, self.version)?;
        let mut row = |name: &str, value: &str| writeln!(out, "  {name:14} {}", text::plain(value));
        row("Configuration", &format!("{origin}{trial}{offline}"))?;
        warnings.iter().try_for_each(|warning| row("", warning))?;
        row("API server", &api)?;
        row("Runtime", self.runtime.as_deref().unwrap_or("has not answered"))?;
        row("Proxier", self.proxier_problem.as_deref().unwrap_or("keeps up"))?;
        row("Pods", &format!("{}, of which stuck: {}", self.pods, self.stuck.len()))?;
        self.problems.iter().try_for_each(|problem| row("Problem", problem))?;
        for Stuck { pod, uid, waiting_for } in &self.stuck {
            // Of some orphans, only the UID is known.
            writeln!(out, "\nPod {} waits for", if pod == "/" { uid } else { pod })?;
            text::waits(out, waiting_for)?;
        }
        text::waits_and_history(out, &self.waiting_for, &self.history)
    }
}
