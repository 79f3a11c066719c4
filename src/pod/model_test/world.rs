//! The API server, the clock and the faults around an [`Agent`].

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::PodStatus;
use keelet_config::Config;
use keelet_model::{Pod, PodSource, PodStatusExt, RestartPolicy};
use tokio::time::Instant;

use super::agent::Agent;
use super::runtime::FakeRuntime;
use crate::pod::manager::event::Event;
use crate::pod::sources::Update;
use crate::pod::status;
use crate::pod::worker::event::Now;

const MAX_PODS: usize = 4;
/// Longer than the longest crash back-off, with room for the starts that follow.
const SETTLING_TIME: Duration = Duration::from_mins(12);

pub struct World {
    random: fastrand::Rng,
    config: Config,
    began: Instant,
    now: Now,
    /// The API server's pods, keyed by UID.
    pods: BTreeMap<String, Arc<Pod>>,
    pods_created: u32,
    is_api_down: bool,
    runtime: FakeRuntime,
    /// `None` after a kill, until the runtime lets keelet start.
    agent: Option<Agent>,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let began = Instant::now();
        Self {
            random: fastrand::Rng::with_seed(seed),
            config: Config::sample(""),
            began,
            now: Now { instant: began, timestamp: Timestamp::from_second(1_800_000_000).unwrap() },
            pods: BTreeMap::new(),
            pods_created: 0,
            is_api_down: false,
            runtime: FakeRuntime::default(),
            agent: None,
        }
    }

    pub fn elapsed(&self) -> Duration {
        self.now.instant - self.began
    }

    /// Most pauses are short, so that faults hit operations under way.
    pub fn random_pause(&mut self) -> Duration {
        let longest = if self.runtime.is_down || self.random.u8(..3) > 0 { 1_500 } else { 180_000 };
        Duration::from_millis(self.random.u64(..longest))
    }

    pub fn inject_fault(&mut self) {
        let uid = self.random.choice(self.pods.keys()).cloned().unwrap_or_default();
        match self.random.u8(..100) {
            0..50 if self.runtime.is_down => self.runtime.is_down = false,
            50..70 if self.is_api_down => self.restore_api(),
            0..25 => self.create_pod(),
            25..33 => self.delete_pod(&uid),
            33..36 => self.remove_pod(&uid),
            36..44 => self.runtime.is_down = true,
            44..50 => self.is_api_down = true,
            50..62 => self.kill_agent(),
            62..68 if !self.runtime.is_down => {
                let relist = self.runtime.relist();
                self.tell_manager(Event::Relisted(relist));
            }
            _ => self.kill_process(&uid),
        }
    }

    pub fn run_for(&mut self, span: Duration) {
        let end = self.now.instant + span;
        loop {
            self.start_agent();
            self.run_agent();
            if self.now.instant == end {
                return;
            }
            let next = self.agent.as_ref().and_then(Agent::next_timer).map_or(end, |timer| timer.min(end));
            assert!(next > self.now.instant, "a machine asks for a time that has passed, and would spin");
            self.now = Now { timestamp: self.now.timestamp + (next - self.now.instant), instant: next };
        }
    }

    pub fn heal(&mut self) {
        self.runtime.is_down = false;
        self.restore_api();
        self.run_for(SETTLING_TIME);
    }

    pub fn assert_pods_have_settled_and_workers_are_idle(&mut self) {
        for (uid, pod) in &self.pods {
            assert!(pod.meta.deletion_timestamp.is_none(), "{uid} is still being deleted");
            assert!(!self.runtime.pods[uid].running().is_empty() || pod.status.is_terminal(), "{uid} does not run");
            assert!(
                pod.spec.restart_policy != RestartPolicy::Always || pod.status.has_condition("Ready"),
                "{uid} is not ready"
            );
        }
        for (uid, worker) in &mut self.agent.as_mut().unwrap().workers {
            assert!(worker.is_idle(self.now), "the worker of {uid} wakes with nothing to do");
        }
    }

    pub fn delete_all_pods(&mut self) {
        self.pods.clone().keys().for_each(|uid| self.delete_pod(uid));
        self.run_for(SETTLING_TIME);
    }

    pub fn assert_nothing_is_left(&self) {
        assert!(self.pods_created > 10);
        let workers = self.agent.as_ref().unwrap().workers.keys();
        let left = Vec::from_iter(self.pods.keys().chain(self.runtime.pods.keys()).chain(workers));
        assert_eq!(left, Vec::<&String>::new());
    }

    fn create_pod(&mut self) {
        if self.pods.len() == MAX_PODS {
            return;
        }
        let policy = ["Always", "OnFailure", "Never"][self.random.usize(..3)];
        let mut pod = Pod::sample(&format!(
            "{{hostNetwork: true, restartPolicy: {policy}, containers: [{{name: a}}, {{name: b}}]}}"
        ));
        self.pods_created += 1;
        pod.meta.uid = format!("pod{}", self.pods_created);
        pod.meta.name = pod.meta.uid.clone();
        pod.status.qos_class = Some("BestEffort".into());
        self.store_pod(pod);
    }

    fn delete_pod(&mut self, uid: &str) {
        let Some(pod) = self.pods.get(uid) else { return };
        let mut pod = Pod::clone(pod);
        pod.meta.deletion_timestamp = Some(self.now.timestamp);
        self.store_pod(pod);
    }

    fn store_pod(&mut self, pod: Pod) {
        let pod = Arc::new(pod);
        self.pods.insert(pod.meta.uid.clone(), pod.clone());
        self.send_watch_event(Update::Applied(pod));
    }

    fn remove_pod(&mut self, uid: &str) {
        if self.pods.remove(uid).is_some() {
            self.send_watch_event(Update::Deleted(uid.into()));
        }
    }

    fn kill_process(&mut self, uid: &str) {
        let Some(pod) = self.runtime.pods.get_mut(uid) else { return };
        let Some(id) = self.random.choice(pod.running()) else { return };
        pod.exit(&id, self.random.i32(0..2), self.now.timestamp);
        pod.sandboxes.iter_mut().filter(|sandbox| sandbox.id == id).for_each(|sandbox| sandbox.ready = false);
    }

    fn kill_agent(&mut self) {
        if let Some(agent) = self.agent.take() {
            agent.kill(&mut self.runtime, &mut self.random, self.now);
        }
    }

    fn start_agent(&mut self) {
        if self.agent.is_some() || self.runtime.is_down {
            return;
        }
        self.agent = Some(Agent::start(&self.runtime));
        for source in [PodSource::File, PodSource::Http] {
            self.tell_manager(Event::Source(Update::All { source, pods: Vec::new(), unreadable: BTreeSet::new() }));
        }
        self.list_pods();
    }

    fn restore_api(&mut self) {
        self.is_api_down = false;
        self.list_pods();
    }

    fn list_pods(&mut self) {
        let pods = self.pods.values().cloned().collect();
        self.send_watch_event(Update::All { source: PodSource::Api, pods, unreadable: BTreeSet::new() });
    }

    fn send_watch_event(&mut self, update: Update) {
        if !self.is_api_down {
            self.tell_manager(Event::Source(update));
        }
    }

    fn tell_manager(&mut self, event: Event) {
        if let Some(agent) = &mut self.agent {
            agent.manager_events.push_back(event);
        }
    }

    /// Goes on for as long as the statuses that the agent writes give it news.
    fn run_agent(&mut self) {
        for _ in 0..20 {
            let healthy = self.healthy_processes();
            let Some(agent) = &mut self.agent else { return };
            agent.run(&self.config, &mut self.runtime, &mut self.random, self.now);
            let running: BTreeSet<_> = self.runtime.pods.values().flat_map(|pod| pod.running()).collect();
            assert!(healthy.is_subset(&running), "a healthy container of a wanted pod is stopped");
            self.report_statuses();
            if self.agent.as_ref().is_some_and(|agent| agent.manager_events.is_empty()) {
                return;
            }
        }
        panic!("the statuses do not come to rest");
    }

    /// The containers that no kill of keelet and no outage may cost.
    fn healthy_processes(&self) -> BTreeSet<String> {
        let wanted = self.pods.values().filter(|pod| pod.meta.deletion_timestamp.is_none());
        let on_node = wanted.filter_map(|pod| self.runtime.pods.get(&pod.meta.uid));
        let healthy = on_node.flat_map(|pod| {
            let has_sandbox = |id: &String| pod.sandboxes.iter().any(|sandbox| sandbox.ready && sandbox.id == *id);
            pod.instances.iter().filter(move |instance| instance.is_alive() && has_sandbox(&instance.sandbox_id))
        });
        healthy.map(|instance| instance.id.clone()).collect()
    }

    fn report_statuses(&mut self) {
        for (uid, pod) in self.pods.clone() {
            let worker = self.agent.as_ref().and_then(|agent| agent.workers.get(&uid)).filter(|_| !self.is_api_down);
            let Some((worker, status)) = worker.and_then(|worker| Some((worker, worker.view.status.as_ref()?))) else {
                continue;
            };
            let status = status::next_step(&pod, &pod.status, status);
            if status != pod.status {
                assert_eq!(status::validation::refusal(&pod, &pod.status, &status), None, "{uid}");
                assert_goes_forward(&uid, &pod.status, &status);
                let mut pod = Pod::clone(&pod);
                pod.status = status;
                self.store_pod(pod);
            } else if pod.meta.deletion_timestamp.is_some() && worker.is_released() {
                self.remove_pod(&uid);
            }
        }
    }
}

fn assert_goes_forward(uid: &str, old: &PodStatus, new: &PodStatus) {
    let rank = |status: &PodStatus| match status.phase.as_deref() {
        None | Some("Pending") => 0,
        Some("Running") => 1,
        Some(_) => 2,
    };
    assert!(rank(old) <= rank(new), "{uid} goes from {:?} back to {:?}", old.phase, new.phase);
    assert!(!old.is_terminal() || old.phase == new.phase, "the final phase of {uid} changes");
    assert!(old.start_time.is_none() || old.start_time == new.start_time, "the start time of {uid} changes");
    for container in old.containers() {
        let restart_count = new.container(&container.name).expect("a container's status is left out").restart_count;
        assert!(restart_count >= container.restart_count, "a restart count of {uid} falls");
    }
}
