//! What to do next for a pod. A pure function of its spec and of what was observed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use keelet_model::{Container, Pod, RestartPolicy, Role};

use super::markers::Marker;
use super::observe::{Observed, RUNS_KEPT, Run, RunState, Sandbox};
use super::resize::Needs;
use crate::pod::probe::Kind;
use crate::volume::MountedVolumes;

const FIRST_BACK_OFF: Duration = Duration::from_secs(10);
/// A container that lasted this long starts again with a clean record.
const FORGIVEN_AFTER: Duration = Duration::from_secs(600);
/// Of the volume that the API server adds to each pod for its service account.
const API_TOKEN_PREFIX: &str = "kube-api-access-";

pub struct Situation<'a> {
    pub pod: &'a Pod,
    pub observed: &'a Observed,
    /// Of running containers, by id.
    pub health: &'a BTreeMap<String, Health>,
    /// What is under way, or has failed and waits for its next try.
    pub busy: &'a BTreeSet<Task>,
    pub resting: &'a BTreeSet<Task>,
    /// Runs, by id, whose back-off has been imposed.
    pub backed_off: &'a BTreeSet<String>,
    pub volumes: &'a MountedVolumes,
    pub sizes: &'a Needs,
    /// The pod has been deleted, refused, preempted or has run out of time.
    pub must_end: bool,
    /// False while a sandbox has to wait for the pod network or for other pods.
    pub may_begin: bool,
    pub max_back_off: Duration,
    pub now: Timestamp,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Health {
    pub started: bool,
    pub ready: bool,
    pub failed: Option<Kind>,
}

/// At most one action with the same task is under way.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Task {
    Sandbox,
    Resize,
    /// By container name.
    Start(String),
    /// By id, as the next.
    Stop(String),
    Remove(String),
}

#[derive(Debug, PartialEq)]
pub enum Action {
    RunSandbox {
        attempt: u32,
    },
    StopSandbox {
        id: String,
    },
    RemoveSandbox {
        id: String,
    },
    Start(Start),
    Resize,
    BackOff {
        name: String,
        after_run: String,
        delay: Duration,
        left: Duration,
    },
    /// Its hook runs at once, but the signal waits until the runs in `after` have ended.
    Stop {
        id: String,
        cause: Cause,
        after: Vec<String>,
    },
    Remove {
        id: String,
    },
}

#[derive(Debug, Default, PartialEq)]
pub struct Start {
    pub name: String,
    /// `None` if no earlier run is known.
    pub attempt: Option<u32>,
    pub back_off: Duration,
    /// A container that was created but never started, as when keelet was killed in between.
    pub resume: Option<String>,
    /// Set if that container runs, and only its postStart hook is left to do.
    pub is_running: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    PodEnds,
    SandboxLost,
    SpecChanged,
    Resized,
    Probe(Kind),
    StateUnknown,
    /// It is not the latest run of a container in the spec.
    Stray,
    PostStartFailed,
    /// The process before this one began to stop it.
    Unfinished,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub enum Progress {
    #[default]
    Active,
    /// Nothing will start again.
    Ending,
    /// Nothing runs.
    Stopped,
}

impl Action {
    pub fn task(&self) -> Task {
        match self {
            Self::RunSandbox { .. } | Self::StopSandbox { .. } => Task::Sandbox,
            Self::Start(Start { name, .. }) | Self::BackOff { name, .. } => Task::Start(name.clone()),
            Self::Resize => Task::Resize,
            Self::Stop { id, .. } => Task::Stop(id.clone()),
            Self::Remove { id } | Self::RemoveSandbox { id } => Task::Remove(id.clone()),
        }
    }
}

pub fn plan(situation: &Situation) -> (Progress, Vec<Action>) {
    let (progress, mut actions) = if situation.must_end || situation.has_run_its_course() {
        let (is_clear, actions) = situation.clear_out(Cause::PodEnds);
        (if is_clear { Progress::Stopped } else { Progress::Ending }, actions)
    } else if let Some(sandbox) = situation.observed.usable_sandbox(situation.pod) {
        let actions =
            situation.stops(sandbox).chain(situation.resize_or_starts(sandbox)).chain(situation.garbage(sandbox));
        (Progress::Active, actions.collect())
    } else {
        (Progress::Active, situation.replace_sandbox())
    };
    actions.retain(|action| !situation.busy.contains(&action.task()));
    (progress, actions)
}

/// Whether a container starts again after this run has ended, for as long as its pod goes on.
pub fn is_restarted(pod: &Pod, observed: &Observed, role: Role, run: &Run) -> bool {
    let policy = pod.spec.restart_policy;
    match role {
        Role::Main => {
            let has_failed = run.exit().is_some_and(|exit| exit.code != 0);
            run.is_replaced() || policy == RestartPolicy::Always || (policy == RestartPolicy::OnFailure && has_failed)
        }
        Role::Init => {
            let is_in_use = observed.usable_sandbox(pod).is_some_and(|sandbox| sandbox.id == run.sandbox_id);
            policy != RestartPolicy::Never && !(run.has_succeeded() && is_in_use)
        }
        Role::Sidecar => true,
        Role::Ephemeral => false,
    }
}

impl Situation<'_> {
    /// Whether the restart policy leaves nothing more to do.
    fn has_run_its_course(&self) -> bool {
        let latest = |container: &Container| self.observed.latest(&container.name);
        let has_failed = |run: &Run| run.exit().is_some() && !run.has_succeeded();
        let init_failed = self
            .pod
            .containers()
            .any(|(role, container)| role == Role::Init && latest(container).is_some_and(has_failed));
        // A new sandbox would run the init containers again.
        let lost_sandbox = self.observed.usable_sandbox(self.pod).is_none()
            && self.observed.all_runs().any(|run| run.state != RunState::Created);
        let is_done = |container: &Container| {
            latest(container).is_some_and(|run| run.exit().is_some() && !self.wants_successor(run))
        };
        (self.pod.spec.restart_policy == RestartPolicy::Never && (init_failed || lost_sandbox))
            || self.pod.spec.containers.iter().all(is_done)
    }

    /// For a main container's run that has ended.
    fn wants_successor(&self, run: &Run) -> bool {
        is_restarted(self.pod, self.observed, Role::Main, run)
    }

    /// Stops the containers, and then the sandboxes. Says whether all of that is done.
    fn clear_out(&self, cause: Cause) -> (bool, Vec<Action>) {
        let alive: Vec<&Run> = self.observed.all_runs().filter(|run| run.is_alive()).collect();
        // A sidecar outlasts the main containers, and the sidecars that started after it. It serves no ephemeral container.
        let is_ephemeral = |run: &Run| self.pod.container(&run.name).is_some_and(|(role, _)| role == Role::Ephemeral);
        let turn = |run: &Run| {
            self.pod.containers().position(|(role, container)| role == Role::Sidecar && container.name == run.name)
        };
        let before = |run: &Run| {
            let earlier =
                alive.iter().filter(|other| turn(run).is_some_and(|own| turn(other).is_none_or(|theirs| theirs > own)));
            earlier.filter(|other| !is_ephemeral(other)).map(|other| other.id.clone()).collect()
        };
        if !alive.is_empty() || self.busy.iter().any(|task| !matches!(task, Task::Remove(_))) {
            return (
                false,
                alive.iter().map(|run| Action::Stop { id: run.id.clone(), cause, after: before(run) }).collect(),
            );
        }
        // The process before this one may have left a start under way. The runtime removes no container that is starting.
        let unstarted = self.observed.all_runs().filter(|run| run.state == RunState::Created);
        let removals: Vec<_> = unstarted.map(|run| Action::Remove { id: run.id.clone() }).collect();
        if !removals.is_empty() {
            return (false, removals);
        }
        let open = self.observed.sandboxes.iter().find(|sandbox| !sandbox.stopped);
        (open.is_none(), open.map(|sandbox| Action::StopSandbox { id: sandbox.id.clone() }).into_iter().collect())
    }

    fn replace_sandbox(&self) -> Vec<Action> {
        let (is_clear, mut actions) = self.clear_out(Cause::SandboxLost);
        if is_clear && self.may_begin && self.has_storage() && !self.resting.contains(&Task::Sandbox) {
            actions.push(Action::RunSandbox {
                attempt: self.observed.sandboxes.first().map_or(0, |last| last.attempt.saturating_add(1)),
            });
        }
        actions.extend(self.empty_sandboxes());
        actions
    }

    /// A pod that cannot have its volumes should hold no address. Its API token, a request away, is no such worry.
    fn has_storage(&self) -> bool {
        let containers = self.pod.containers().filter(|(role, _)| *role != Role::Ephemeral);
        let mut names = containers.flat_map(|(_, container)| container.volume_names());
        names.all(|name| name.starts_with(API_TOKEN_PREFIX) || self.volumes.contains_key(name))
    }

    fn has_volumes(&self, container: &Container) -> bool {
        container.volume_names().all(|name| self.volumes.contains_key(name))
    }

    fn stops(&self, sandbox: &Sandbox) -> impl Iterator<Item = Action> {
        self.observed.all_runs().filter(|run| run.is_alive()).filter_map(|run| {
            Some(Action::Stop { id: run.id.clone(), cause: self.cause_to_stop(run, sandbox)?, after: Vec::new() })
        })
    }

    fn cause_to_stop(&self, run: &Run, sandbox: &Sandbox) -> Option<Cause> {
        let is_current =
            run.sandbox_id == sandbox.id && self.observed.latest(&run.name).is_some_and(|latest| latest.id == run.id);
        let failed_probe = self.health.get(&run.id).and_then(|health| health.failed);
        // A start whose hook has failed stops its container itself.
        let is_starting = self.busy.contains(&Task::Start(run.name.clone()));
        match self.pod.container(&run.name).filter(|_| is_current) {
            None => Some(Cause::Stray),
            Some(_) if run.state == RunState::Unknown => Some(Cause::StateUnknown),
            Some((Role::Main | Role::Sidecar, container)) if run.is_outdated(container) => Some(Cause::SpecChanged),
            Some(_) if self.sizes.restarts.contains(&run.id) => Some(Cause::Resized),
            Some(_) if run.marker >= Some(Marker::Stop) && !is_starting => Some(Cause::Unfinished),
            Some(_) => failed_probe.map(Cause::Probe),
        }
    }

    /// The pod's cgroup changes after the containers that restart for it have stopped, and before any starts.
    /// A change that has failed holds back nothing.
    fn resize_or_starts(&self, sandbox: &Sandbox) -> Vec<Action> {
        let change = self.sizes.change.as_ref().filter(|_| !self.resting.contains(&Task::Resize));
        let is_stopping = self.observed.all_runs().any(|run| run.is_alive() && self.sizes.restarts.contains(&run.id));
        let mut actions =
            if change.is_some_and(|change| change.of_pod.is_some()) { Vec::new() } else { self.starts(sandbox) };
        actions.extend(change.filter(|_| !is_stopping).map(|_| Action::Resize));
        actions
    }

    /// Containers start one at a time and in order, since pods use a postStart hook to hold back the next.
    /// One that cannot start holds back none. Ephemeral containers wait for nobody.
    fn starts(&self, sandbox: &Sandbox) -> Vec<Action> {
        let is_starting = |container: &Container| self.busy.contains(&Task::Start(container.name.clone()));
        let mut has_turn =
            !self.pod.containers().any(|(role, container)| role != Role::Ephemeral && is_starting(container));
        let mut actions = Vec::new();
        for (role, container) in self.due(sandbox) {
            if self.resting.contains(&Task::Start(container.name.clone())) || !self.has_volumes(container) {
                continue;
            }
            match self.start(container, sandbox) {
                Some(start @ Action::Start(_)) if role != Role::Ephemeral => {
                    actions.extend(std::mem::take(&mut has_turn).then_some(start))
                }
                other => actions.extend(other),
            }
        }
        actions
    }

    /// The containers that should run now and do not.
    fn due(&self, sandbox: &Sandbox) -> Vec<(Role, &Container)> {
        let here =
            |container: &Container| self.observed.latest(&container.name).filter(|run| run.sandbox_id == sandbox.id);
        // Whatever came before a container of this sandbox has done its part, even if the runtime has lost it since.
        let staged: Vec<(Role, &Container)> = self.pod.containers().collect();
        let reached = staged
            .iter()
            .rposition(|(role, container)| *role != Role::Ephemeral && here(container).is_some())
            .unwrap_or(0);
        let mut due = Vec::new();
        let mut is_blocked = false;
        for (index, (role, container)) in staged.into_iter().enumerate() {
            let latest = self.observed.latest(&container.name);
            let has_ended = latest.filter(|run| run.exit().is_some());
            let (is_wanted, lets_pass) = match role {
                Role::Init => {
                    let is_done = index < reached || here(container).is_some_and(Run::has_succeeded);
                    (!is_done, is_done)
                }
                Role::Sidecar => (
                    true,
                    index < reached
                        || here(container)
                            .and_then(|run| self.health.get(&run.id))
                            .is_some_and(|health| health.started),
                ),
                Role::Main => (has_ended.is_none_or(|run| self.wants_successor(run)), true),
                Role::Ephemeral => (has_ended.is_none(), true),
            };
            let needs_hook = |run: &Run| run.awaits_post_start() && self.cause_to_stop(run, sandbox).is_none();
            let needs_start = latest.is_none_or(|run| !run.is_alive() || needs_hook(run));
            if is_wanted && (!is_blocked || role == Role::Ephemeral) && needs_start {
                due.push((role, container));
            }
            is_blocked |= !lets_pass;
        }
        due
    }

    /// The first restart comes at once. Each further one waits twice as long as the last, counted from the exit.
    fn start(&self, container: &Container, sandbox: &Sandbox) -> Option<Action> {
        let name = container.name.clone();
        let Some(last) = self.observed.latest(&name) else {
            return Some(Action::Start(Start { name, ..Start::default() }));
        };
        let Some(exit) = last.exit() else {
            let resume = Start {
                name,
                attempt: Some(last.attempt),
                back_off: last.back_off,
                resume: Some(last.id.clone()),
                is_running: last.is_alive(),
            };
            return self.can_resume(last, sandbox).then_some(Action::Start(resume));
        };
        let span = |from: Timestamp, to: Timestamp| Duration::try_from(to.duration_since(from)).unwrap_or_default();
        let finished = exit.finished_at.unwrap_or_default();
        let is_forgiven = last.is_outdated(container)
            || self.sizes.restarts.contains(&last.id)
            || span(last.created_at, finished) > FORGIVEN_AFTER;
        let delay = if is_forgiven { Duration::ZERO } else { last.back_off.min(self.max_back_off) };
        let left = delay.saturating_sub(span(finished, self.now));
        Some(if left.is_zero() || self.backed_off.contains(&last.id) {
            let back_off = (2 * delay).max(FIRST_BACK_OFF).min(self.max_back_off);
            Action::Start(Start { name, attempt: Some(last.attempt.saturating_add(1)), back_off, ..Start::default() })
        } else {
            Action::BackOff { name, after_run: last.id.clone(), delay, left }
        })
    }

    fn can_resume(&self, run: &Run, sandbox: &Sandbox) -> bool {
        let is_latest = self.observed.latest(&run.name).is_some_and(|latest| latest.id == run.id);
        is_latest
            && !run.is_spoilt
            && run.sandbox_id == sandbox.id
            && self.pod.container(&run.name).is_some_and(|(_, container)| !run.is_outdated(container))
    }

    fn garbage(&self, sandbox: &Sandbox) -> impl Iterator<Item = Action> {
        let runs = self.observed.runs.values().flat_map(|runs| runs.iter().enumerate());
        let useless = runs.filter(|(age, run)| match run.state {
            RunState::Exited(_) => *age >= RUNS_KEPT && !run.removed,
            RunState::Created => !self.can_resume(run, sandbox),
            RunState::Running(_) | RunState::Unknown => false,
        });
        useless.map(|(_, run)| Action::Remove { id: run.id.clone() }).chain(self.empty_sandboxes())
    }

    /// The newest sandbox stays, because it carries the count of attempts.
    fn empty_sandboxes(&self) -> impl Iterator<Item = Action> {
        let is_empty = |sandbox: &&Sandbox| {
            !sandbox.ready && self.observed.all_runs().all(|run| run.removed || run.sandbox_id != sandbox.id)
        };
        self.observed
            .sandboxes
            .iter()
            .skip(1)
            .filter(is_empty)
            .map(|sandbox| Action::RemoveSandbox { id: sandbox.id.clone() })
    }
}
