//! The tasks that watch what runs of a pod: one for each process's exit, and one for each container's probes.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use jiff::Timestamp;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::actions::ActionRunner;
use crate::pod::observed_state::{InstanceState, ObservedState};
use crate::pod::probe::metrics::ProbeLabels;
use crate::pod::probe::{ProbeResults, ProbeStatus, Prober, ProberHandle};
use crate::runtime::{Runtime, exits};
use crate::supervisor;

#[derive(Default)]
pub struct Watchers {
    pub probe_result_changed: Arc<Notify>,
    /// Cancelled when the pod terminates, which ends all probes but those of readiness.
    pub terminating: CancellationToken,
    /// Keyed by the id of the container or the sandbox.
    exits: HashMap<String, AbortOnDropHandle<()>>,
    /// Keyed by container id.
    probers: BTreeMap<String, ProberHandle>,
}

impl Watchers {
    /// Tells `listener` when any sandbox or container that runs now exits.
    pub fn watch_exits(&mut self, runtime: &Runtime, observed: &ObservedState, listener: &Arc<Notify>) {
        let sandboxes = observed.sandboxes.iter().filter(|sandbox| sandbox.ready);
        let sandboxes = sandboxes.map(|sandbox| (&sandbox.id, sandbox.pid, true));
        let running = observed.all_instances().filter(|instance| matches!(instance.state, InstanceState::Running(_)));
        let running = running.map(|instance| (&instance.id, instance.pid, false));
        let mut previous = std::mem::take(&mut self.exits);
        for (id, pid, is_sandbox) in sandboxes.chain(running) {
            let watcher = previous.remove(id).filter(|watcher| !watcher.is_finished()).unwrap_or_else(|| {
                let runtime = runtime.clone();
                let id = id.clone();
                let listener = listener.clone();
                AbortOnDropHandle::new(supervisor::spawn("exit watcher", async move {
                    if is_sandbox {
                        exits::wait_for_sandbox(&runtime, &id, pid).await;
                    } else {
                        exits::wait_for_container(&runtime, &id, pid).await;
                    }
                    listener.notify_one();
                }))
            });
            self.exits.insert(id.clone(), watcher);
        }
    }

    pub fn start_prober(
        &mut self,
        runner: &ActionRunner,
        id: String,
        name: &str,
        started_at: Timestamp,
        initial: ProbeStatus,
    ) {
        let Some((role, container)) = runner.pod.container(name) else { return };
        let prober = Prober {
            target: runner.target(&id, container),
            started_at,
            events: runner.events.about_container(role, name),
            labels: ProbeLabels::new(&runner.pod, name),
            terminating: self.terminating.clone(),
            result_changed: self.probe_result_changed.clone(),
            results: watch::Sender::default(),
        };
        self.probers.insert(id, prober.spawn(initial));
    }

    pub fn stop_prober(&mut self, id: &str) {
        self.probers.remove(id);
    }

    pub fn probe_results(&self) -> BTreeMap<String, ProbeResults> {
        self.probers.iter().map(|(id, prober)| (id.clone(), prober.results())).collect()
    }
}
