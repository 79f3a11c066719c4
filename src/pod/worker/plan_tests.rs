//! The plan and the status, played against a runtime that exists only as [`ObservedState`].

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::PodStatus;
use keelet_model::{ContainerType, Pod, PodStatusExt, RestartPolicy};

use super::plan::{Action, ActionKey, PlanInputs, StopReason, plan};
use crate::pod::observed_state::{Exit, Instance, InstanceState, Marker, ObservedState, Sandbox};
use crate::pod::probe::ProbeStatus;
use crate::pod::restart_policy::SyncPhase;
use crate::pod::status;

#[derive(Default)]
struct World {
    pod: Pod,
    observed: ObservedState,
    /// Actions that have been planned and have yet to take effect.
    pending: Vec<Action>,
    must_terminate: bool,
    sync_phase: SyncPhase,
    status: PodStatus,
    /// What the API server holds.
    stored: PodStatus,
    now: Timestamp,
    ids: u32,
    /// What has happened, as in `start a`.
    history: Vec<String>,
}

impl World {
    fn new(spec: &str) -> Self {
        Self { pod: Pod::sample(&format!("hostNetwork: true\n{spec}")), ..Self::default() }
    }

    fn plan(&mut self) {
        let running = self.observed.all_instances().filter(|instance| instance.is_alive());
        let probe_status = running
            .map(|instance| (instance.id.clone(), ProbeStatus { started: true, ready: true, failed: None }))
            .collect();
        let (sync_phase, actions) = plan(&PlanInputs {
            pod: &self.pod,
            observed: &self.observed,
            probe_status: &probe_status,
            in_flight: &self.pending.iter().map(Action::key).collect::<BTreeSet<ActionKey>>(),
            backing_off: &BTreeSet::new(),
            backed_off: &BTreeSet::new(),
            volumes: &HashMap::new(),
            resize_needs: &Default::default(),
            must_terminate: self.must_terminate || self.sync_phase > SyncPhase::Active,
            may_create_sandbox: true,
            max_back_off: Duration::from_secs(300),
            now: self.now,
        });
        self.sync_phase = sync_phase;
        self.pending.extend(actions.into_iter().filter(|action| !matches!(action, Action::BackOff { .. })));
        self.status = status::compute(&status::StatusInputs {
            pod: &self.pod,
            observed: &self.observed,
            probe_status: &probe_status,
            waiting_reasons: &BTreeMap::new(),
            actuated_resources: &HashMap::new(),
            actuated_pod: None,
            device_health: &BTreeMap::new(),
            resizing: None,
            sync_phase,
            is_removed: false,
            failure: None,
            pod_ips: &[],
            node_ips: &[],
            runtime: &Default::default(),
            previous: &self.status,
            reported: &self.status,
            now: self.now,
        });
    }

    /// Returns false for a stop whose turn has not come.
    fn carry_out(&mut self, index: usize) -> bool {
        if let Action::Stop { after, .. } = &self.pending[index]
            && self.observed.all_instances().any(|instance| instance.is_alive() && after.contains(&instance.id))
        {
            return false;
        }
        self.ids += 1;
        let id = self.ids.to_string();
        match self.pending.remove(index) {
            Action::RunSandbox { attempt } => {
                assert!(
                    self.observed.all_instances().all(|instance| !instance.is_alive()),
                    "a new sandbox beside running containers"
                );
                let sandbox = Sandbox { id, attempt, ready: true, host_network: true, ..Sandbox::default() };
                self.observed.sandboxes.insert(0, sandbox);
            }
            Action::StopSandbox { id } => {
                let sandbox = self.observed.sandboxes.iter_mut().find(|sandbox| sandbox.id == id).unwrap();
                sandbox.ready = false;
                sandbox.stopped = true;
            }
            Action::RemoveSandbox { id } => self.observed.sandboxes.retain(|sandbox| sandbox.id != id),
            Action::Start(start) => {
                assert!(
                    !self.observed.instances_of(&start.name).iter().any(Instance::is_alive),
                    "{} runs twice",
                    start.name
                );
                self.history.push(format!("start {}", start.name));
                let instance = Instance {
                    id,
                    name: start.name.clone(),
                    sandbox_id: self.observed.sandboxes[0].id.clone(),
                    attempt: start.attempt.unwrap_or(0),
                    state: InstanceState::Running(self.now),
                    back_off: start.back_off,
                    created_at: self.now,
                    ..Instance::default()
                };
                self.observed.instances.entry(start.name).or_default().insert(0, instance);
            }
            Action::Reset { ids } => {
                self.history.push("reset".into());
                let reset =
                    self.observed.instances.values_mut().flatten().filter(|instance| ids.contains(&instance.id));
                reset.for_each(|instance| instance.marker = Some(Marker::Reset));
            }
            Action::Stop { id, reason, .. } => {
                let stopped = self.observed.instances.values_mut().flatten().find(|instance| instance.id == id);
                if let Some(stopped) = stopped.filter(|_| reason == StopReason::RestartAllContainers) {
                    stopped.marker = Some(Marker::Restart);
                }
                let name = self
                    .observed
                    .all_instances()
                    .find(|instance| instance.id == id && instance.is_alive())
                    .map(|instance| instance.name.clone());
                self.history.extend(name.iter().map(|name| format!("stop {name}")));
                name.inspect(|name| self.exit(name, 143));
            }
            Action::Remove { id } => self
                .observed
                .instances
                .values_mut()
                .for_each(|instances| instances.retain(|instance| instance.id != id)),
            Action::BackOff { .. } | Action::Resize => {}
        }
        true
    }

    fn exit(&mut self, name: &str, code: i32) {
        for instance in
            self.observed.instances.get_mut(name).into_iter().flatten().filter(|instance| instance.is_alive())
        {
            instance.state = InstanceState::Exited(Exit { code, finished_at: Some(self.now), ..Exit::default() });
        }
    }

    /// Goes on until nothing is left to do, and tells what was done.
    fn settle(&mut self) -> String {
        for _ in 0..100 {
            self.plan();
            if !(0..self.pending.len()).any(|index| self.carry_out(index)) {
                assert_eq!(self.pending, [], "stops wait for each other");
                return std::mem::take(&mut self.history).join(", ");
            }
        }
        panic!("the plan does not come to rest");
    }

    fn after_exit(&mut self, name: &str, code: i32) -> String {
        self.exit(name, code);
        self.settle()
    }

    fn phase(&self) -> &str {
        self.status.phase.as_deref().unwrap_or_default()
    }
}

#[test]
fn a_sandbox_waits_for_all_volumes_but_the_token_and_a_container_for_all() {
    for (volume, sandboxes) in [("data", 0), ("kube-api-access-x7k2p", 1)] {
        let mut world = World::new(&format!("containers: [{{name: a, volumeMounts: [{{name: {volume}}}]}}]"));
        assert_eq!((world.settle().as_str(), world.observed.sandboxes.len()), ("", sandboxes), "{volume}");
    }
}

const STAGED: &str = "initContainers: [{name: s1, restartPolicy: Always}, {name: i}, {name: s2, restartPolicy: Always}]
containers: [{name: a}, {name: b}]";

#[test]
fn containers_start_in_order_and_sidecars_stop_last_in_reverse() {
    let mut world = World::new(STAGED);
    assert_eq!((world.settle(), world.phase()), ("start s1, start i".into(), "Pending"));
    assert_eq!((world.after_exit("i", 0), world.phase()), ("start s2, start a, start b".into(), "Running"));
    assert_eq!(world.after_exit("s1", 0), "start s1");
    world.must_terminate = true;
    assert_eq!((world.settle(), world.phase()), ("stop a, stop b, stop s2, stop s1".into(), "Failed"));
}

#[test]
fn each_restart_policy_has_its_outcome() {
    let cases = [
        ("Always", 0, "start a", "Running"),
        ("OnFailure", 1, "start a", "Running"),
        ("OnFailure", 0, "", "Succeeded"),
        ("Never", 0, "", "Succeeded"),
        ("Never", 1, "", "Failed"),
    ];
    for (policy, code, actions, phase) in cases {
        let mut world = World::new(&format!("restartPolicy: {policy}\ncontainers: [{{name: a}}]"));
        world.settle();
        assert_eq!((world.after_exit("a", code).as_str(), world.phase()), (actions, phase), "{policy} {code}");
    }
}

#[test]
fn a_containers_own_policy_and_rules_beat_the_pods() {
    let on_42 =
        "restartPolicy: Never, restartPolicyRules: [{action: Restart, exitCodes: {operator: In, values: [42]}}]";
    let unless_42 = &on_42.replace("In", "NotIn");
    for (of_pod, of_container, code, actions, phase) in [
        ("Always", "restartPolicy: Never", 1, "", "Failed"),
        ("Always", "restartPolicy: OnFailure", 0, "", "Succeeded"),
        ("Never", "restartPolicy: OnFailure", 1, "start a", "Running"),
        ("Always", on_42, 42, "start a", "Running"),
        ("Always", on_42, 7, "", "Failed"),
        ("Never", unless_42, 0, "start a", "Running"),
        ("Never", unless_42, 42, "", "Failed"),
    ] {
        let mut world = World::new(&format!("restartPolicy: {of_pod}\ncontainers: [{{name: a, {of_container}}}]"));
        world.settle();
        assert_eq!((world.after_exit("a", code).as_str(), world.phase()), (actions, phase), "{of_container} {code}");
    }
    for (code, actions, phase) in [(42, "start i", "Pending"), (7, "", "Failed"), (0, "start a", "Running")] {
        let mut world = World::new(&format!("initContainers: [{{name: i, {on_42}}}]\ncontainers: [{{name: a}}]"));
        world.settle();
        assert_eq!((world.after_exit("i", code).as_str(), world.phase()), (actions, phase), "{code}");
    }
}

/// [`STAGED`], in which any failure of `a` restarts all containers.
fn staged_with_restart_all() -> String {
    let rule = "{action: RestartAllContainers, exitCodes: {operator: NotIn, values: [0]}}";
    STAGED.replace("{name: a}", &format!("{{name: a, restartPolicy: Never, restartPolicyRules: [{rule}]}}"))
}

#[test]
fn a_rule_restarts_the_whole_pod_from_its_first_init_container() {
    let mut world = World::new(&format!("restartPolicy: Never\n{}", staged_with_restart_all()));
    world.settle();
    world.after_exit("i", 0);
    world.after_exit("b", 0);
    world.exit("a", 1);
    world.plan();
    assert!(world.status.has_condition("AllContainersRestarting"));
    assert_eq!((world.settle(), world.phase()), ("stop s1, stop s2, reset, start s1, start i".into(), "Running"));
    assert!(!world.status.has_condition("AllContainersRestarting") && world.status.has_condition("Initialized"));
    let waiting = world.status.container("b").unwrap().state.clone().unwrap().waiting.unwrap();
    assert_eq!(waiting.reason.unwrap(), "RestartingAllContainers");
    assert_eq!((world.after_exit("i", 0), world.observed.sandboxes.len()), ("start s2, start a, start b".into(), 1));

    // Only the container that keeps calling for a restart backs off.
    assert_eq!(world.after_exit("a", 1), "stop b, stop s1, stop s2, reset, start s1, start i");
    assert_eq!(world.after_exit("i", 0), "start s2, start b");
    world.now += Duration::from_secs(10);
    assert_eq!(world.settle(), "start a");

    world.after_exit("a", 1);
    assert_eq!((world.after_exit("i", 1), world.phase()), ("stop s1".into(), "Failed"));
}

#[test]
fn crashes_back_off_and_a_long_run_is_forgiven() {
    let mut world = World::new("containers: [{name: a}]");
    world.settle();
    let mut wait_after = |lifetime| {
        world.now += Duration::from_secs(lifetime);
        world.exit("a", 1);
        let waited = (0..).find(|_| {
            let has_started = !world.settle().is_empty();
            world.now += Duration::from_secs(u64::from(!has_started));
            has_started
        });
        waited.unwrap()
    };
    assert_eq!([1, 1, 1, 1, 1, 1, 1, 600, 601, 1].map(&mut wait_after), [0, 10, 20, 40, 80, 160, 300, 300, 0, 10]);
    assert_eq!((world.observed.instances_of("a").len(), world.status.container("a").unwrap().restart_count), (2, 10));
}

#[test]
fn a_lost_sandbox_runs_the_init_containers_again_unless_nothing_may_restart() {
    for (policy, actions, phase) in [("Always", "stop a, start i", "Running"), ("Never", "stop a", "Failed")] {
        let spec = format!("restartPolicy: {policy}\ninitContainers: [{{name: i}}]\ncontainers: [{{name: a}}]");
        let mut world = World::new(&spec);
        world.settle();
        world.after_exit("i", 0);
        world.observed.sandboxes[0].ready = false;
        assert_eq!((world.settle().as_str(), world.phase()), (actions, phase));
    }
}

#[test]
fn a_container_that_is_being_replaced_does_not_seem_final_when_its_pod_is_deleted() {
    let mut world = World::new("restartPolicy: OnFailure\ncontainers: [{name: a}]");
    world.settle();
    world.observed.instances.get_mut("a").unwrap()[0].marker = Some(Marker::Restart);
    world.exit("a", 0);
    world.plan();
    world.must_terminate = true;
    world.plan();
    assert!(world.status.container("a").unwrap().state.as_ref().unwrap().waiting.is_some());
    assert_eq!((world.settle().as_str(), world.phase()), ("start a, stop a", "Failed"));
}

#[test]
fn any_sequence_of_events_keeps_the_promises() {
    for seed in 0..400 {
        let mut random = fastrand::Rng::with_seed(seed);
        let policy = ["Always", "OnFailure", "Never"][random.usize(..3)];
        let containers = if seed % 4 == 0 { staged_with_restart_all() } else { STAGED.into() };
        let mut world = World::new(&format!("restartPolicy: {policy}\n{containers}"));
        for _ in 0..150 {
            let before = world.status.clone();
            match random.u8(..100) {
                0 => world.must_terminate = true,
                1..3 => world.observed.sandboxes.iter_mut().for_each(|sandbox| sandbox.ready = false),
                // A restart of keelet, which forgets all that is under way.
                3..6 => world.pending.clear(),
                6..25 => world.exit(["s1", "i", "i", "s2", "a", "b"][random.usize(..6)], random.i32(0..2)),
                25..35 => world.now += Duration::from_secs(random.u64(..400)),
                _ if world.pending.is_empty() => {}
                _ => _ = world.carry_out(random.usize(..world.pending.len())),
            }
            world.plan();
            check_promises(&world, &before, seed);
            // Some statuses are overtaken before they are sent.
            if random.bool() {
                let sent = status::next_step(&world.pod, &world.stored, &world.status);
                assert_eq!(status::validation::refusal(&world.pod, &world.stored, &sent), None, "seed {seed}");
                world.stored = sent;
            }
        }
        world.must_terminate = true;
        world.settle();
        assert!(world.status.is_terminal() && world.observed.sandboxes.iter().all(|one| one.stopped), "seed {seed}");
    }
}

fn check_promises(world: &World, before: &PodStatus, seed: u64) {
    assert!(!before.is_terminal() || before.phase == world.status.phase, "seed {seed}: a final phase changed");
    assert!(
        !world.status.is_terminal() || !world.observed.all_instances().any(Instance::is_alive),
        "seed {seed}: ended, yet runs"
    );
    assert!(before.phase.as_deref() != Some("Running") || world.phase() != "Pending", "seed {seed}: Pending again");
    for old in before.containers() {
        assert!(world.status.container(&old.name).unwrap().restart_count >= old.restart_count, "seed {seed}");
    }
    for (role, container) in world.pod.containers() {
        let starts = world.history.iter().filter(|entry| **entry == format!("start {}", container.name)).count();
        let may_restart = role == ContainerType::Sidecar || world.pod.spec.restart_policy != RestartPolicy::Never;
        let resets = world.history.iter().filter(|entry| *entry == "reset").count();
        assert!(may_restart || starts <= 1 + resets, "seed {seed}: {} ran twice", container.name);
        for instance in world
            .observed
            .instances_of(&container.name)
            .iter()
            .filter(|instance| role == ContainerType::Main && instance.is_alive())
        {
            let init = world.observed.latest("i").filter(|init| init.sandbox_id == instance.sandbox_id);
            assert!(
                init.is_some_and(Instance::has_succeeded),
                "seed {seed}: {} runs before its init container",
                instance.name
            );
        }
    }
}
