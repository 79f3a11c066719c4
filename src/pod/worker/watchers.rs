//! The tasks that keep an eye on what runs of a pod: one for each exit to come, and one for each container's probes.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::PodStatus;
use keelet_model::{Role, StatusExt};
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::act::Job;
use super::observe::{Observed, RunState};
use super::plan::Health;
use crate::pod::probe::{Kind, Monitor, Prober};
use crate::runtime::exits;
use crate::supervisor;

pub struct Watchers {
    runtime_changed: Arc<Notify>,
    pub verdict_changed: Arc<Notify>,
    pub ending: CancellationToken,
    /// By the id of the container or sandbox.
    exits: BTreeMap<String, AbortOnDropHandle<()>>,
    probes: BTreeMap<String, Monitor>,
}

impl Watchers {
    pub fn new(runtime_changed: Arc<Notify>) -> Self {
        Self {
            runtime_changed,
            verdict_changed: Arc::default(),
            ending: CancellationToken::new(),
            exits: BTreeMap::new(),
            probes: BTreeMap::new(),
        }
    }

    pub fn watch_exits(&mut self, job: &Job, observed: &Observed) {
        let sandboxes =
            observed.sandboxes.iter().filter(|sandbox| sandbox.ready).map(|sandbox| (&sandbox.id, sandbox.pid, true));
        let running = observed
            .all_runs()
            .filter(|run| matches!(run.state, RunState::Running(_)))
            .map(|run| (&run.id, run.pid, false));
        let mut old = std::mem::take(&mut self.exits);
        for (id, pid, is_sandbox) in sandboxes.chain(running) {
            let watcher = old.remove(id).filter(|watcher| !watcher.is_finished()).unwrap_or_else(|| {
                let runtime = job.shared.runtime.clone();
                let id = id.clone();
                let listener = self.runtime_changed.clone();
                AbortOnDropHandle::new(supervisor::spawn("exit watcher", async move {
                    if is_sandbox {
                        exits::of_sandbox(&runtime, &id, pid).await
                    } else {
                        exits::of_container(&runtime, &id, pid).await
                    }
                    listener.notify_one();
                }))
            });
            self.exits.insert(id.clone(), watcher);
        }
    }

    /// The health of each running container, by id. Until its probes have a verdict, what `reported` says of that
    /// very container holds, so that a restart of keelet changes nothing.
    pub fn health(&mut self, job: &Job, observed: &Observed, reported: &PodStatus) -> BTreeMap<String, Health> {
        let mut old = std::mem::take(&mut self.probes);
        let mut all = BTreeMap::new();
        for (role, container) in job.pod.containers().filter(|(role, _)| *role != Role::Ephemeral) {
            let Some(run) = observed.latest(&container.name).filter(|run| run.has_started()) else { continue };
            let RunState::Running(started_at) = run.state else { continue };
            let told = reported
                .container(&run.name)
                .filter(|status| status.container_id.as_ref().is_some_and(|id| id.ends_with(&run.id)));
            let has_started =
                container.startup_probe.is_none() || told.is_some_and(|status| status.started == Some(true));
            if Kind::ALL.iter().any(|kind| kind.of(container).is_some()) {
                // A pod on the node's network can get another address while it runs.
                let known = old.remove(&run.id).filter(|monitor| monitor.pod_ip == job.pod_ips.first().copied());
                let monitor = known.unwrap_or_else(|| {
                    let target = job.target(&run.id, container);
                    let events = job.events.about_container(role, &run.name);
                    let ending = self.ending.clone();
                    let listener = self.verdict_changed.clone();
                    let labels = crate::pod::metrics::ProbeLabels::new(&job.pod, &run.name);
                    Prober { target, started_at, events, labels, ending, listener, verdicts: watch::Sender::default() }
                        .spawn(has_started)
                });
                self.probes.insert(run.id.clone(), monitor);
            }
            let verdicts = self.probes.get(&run.id).map(Monitor::verdicts).unwrap_or_default();
            let started = verdicts.started.unwrap_or(has_started);
            let ready = verdicts
                .ready
                .unwrap_or(container.readiness_probe.is_none() || told.is_some_and(|status| status.ready));
            let failed = [(verdicts.started, Kind::Startup), (verdicts.alive, Kind::Liveness)]
                .into_iter()
                .find(|(verdict, _)| *verdict == Some(false));
            all.insert(
                run.id.clone(),
                Health { started, ready: started && ready, failed: failed.map(|(_, kind)| kind) },
            );
        }
        all
    }
}
