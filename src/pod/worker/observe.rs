//! What the runtime has of one pod.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerState, PodStatus};
use keelet_host::process::cgroup_of;
use keelet_host::{blocking, files};
use keelet_model::{Container, Pod, StatusExt, seconds};

use super::markers::{Marker, Markers};
use super::resize::Size;
use crate::pod::store::{Presence, Process};
use crate::runtime;
use crate::runtime::wire::namespaces::Mode;
use crate::runtime::wire::{ContainerState as State, SandboxState};
use crate::runtime::{Runtime, exits, labels, logs, wire};

/// A container's status shows its latest run and the one before.
pub const RUNS_KEPT: usize = 2;
const MAX_MESSAGE: u64 = 4 << 10;
const LOG_FALLBACK: (u64, usize) = (80, 2 << 10);

#[derive(Clone, Debug, Default)]
pub struct Observed {
    /// Newest first.
    pub sandboxes: Vec<Sandbox>,
    /// By container name, newest first.
    pub runs: BTreeMap<String, Vec<Run>>,
}

#[derive(Clone, Debug, Default)]
pub struct Sandbox {
    pub id: String,
    pub attempt: u32,
    pub handler: String,
    pub ready: bool,
    /// Set once we have stopped it. Until then, even a dead sandbox may hold its address.
    pub stopped: bool,
    pub host_network: bool,
    pub ips: Vec<IpAddr>,
    pub created_at: Timestamp,
    pub pid: Option<i32>,
    pub cgroup: Option<PathBuf>,
}

/// One container in the runtime: one attempt at a container of the spec.
#[derive(Clone, Debug, Default)]
pub struct Run {
    pub id: String,
    pub name: String,
    pub sandbox_id: String,
    pub attempt: u32,
    pub state: RunState,
    /// Set if only we or the pod's status remember it. What has run once must not seem never to have run.
    pub removed: bool,
    /// Set if its start was cut short before its process could run. It counts as only created, but cannot be resumed.
    pub is_spoilt: bool,
    pub marker: Option<Marker>,
    pub hash: Option<String>,
    /// How long the next run has to wait after this one's end.
    pub back_off: Duration,
    pub created_at: Timestamp,
    pub image: String,
    pub image_ref: String,
    pub user: Option<wire::container_status::LinuxUser>,
    pub pid: Option<i32>,
    pub cgroup: Option<PathBuf>,
    /// As the runtime told when it was first seen in its state.
    pub size: Option<Size>,
    /// Its preStop hook and ports, for when its spec is gone.
    pub parting: Option<Box<Container>>,
    /// Its log and its termination message, which go when it does.
    pub files: Vec<PathBuf>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum RunState {
    #[default]
    Created,
    Running(Timestamp),
    Exited(Exit),
    /// The runtime has lost track of it, so it may be running.
    Unknown,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Exit {
    pub code: i32,
    pub reason: String,
    pub message: String,
    pub started_at: Option<Timestamp>,
    pub finished_at: Option<Timestamp>,
}

impl Exit {
    /// For a container whose end nobody saw.
    pub fn unseen() -> Self {
        let message = "The container could not be located when the pod was terminated".into();
        Self { code: 137, reason: "ContainerStatusUnknown".into(), message, ..Self::default() }
    }
}

impl Run {
    pub fn is_alive(&self) -> bool {
        matches!(self.state, RunState::Running(_) | RunState::Unknown)
    }

    pub fn exit(&self) -> Option<&Exit> {
        if let RunState::Exited(exit) = &self.state { Some(exit) } else { None }
    }

    pub fn has_succeeded(&self) -> bool {
        !self.is_replaced() && self.exit().is_some_and(|exit| exit.code == 0 && exit.reason != "OOMKilled")
    }

    /// Whether keelet stops it in order to start it again. Its exit code then says nothing about its work.
    pub fn is_replaced(&self) -> bool {
        self.marker == Some(Marker::Restart)
    }

    pub fn awaits_post_start(&self) -> bool {
        matches!(self.state, RunState::Running(_)) && self.marker == Some(Marker::PostStart)
    }

    /// False until its process has begun and its postStart hook has returned.
    pub fn has_started(&self) -> bool {
        self.state != RunState::Created && !self.awaits_post_start()
    }

    /// Whether the spec has changed in a way that calls for a new container.
    pub fn is_outdated(&self, container: &Container) -> bool {
        self.hash.as_ref().is_some_and(|hash| *hash != labels::container_hash(&container.name, &container.image))
    }

    fn is_in(&self, state: State) -> bool {
        matches!(
            (&self.state, state),
            (RunState::Created, State::Created)
                | (RunState::Running(_), State::Running)
                // A runtime that loses track of a container does not bring it back to life.
                | (RunState::Exited(_), State::Exited | State::Unknown)
        )
    }
}

impl Observed {
    /// The runs that a status tells of, which the runtime may have lost by now.
    pub fn from_status(status: &PodStatus) -> Self {
        let mut observed = Self::default();
        for container in status.containers() {
            let run = |state: &Option<ContainerState>, attempt: i32| {
                let (id, state) = match state.as_ref()? {
                    ContainerState { running: Some(_), .. } => (container.container_id.as_ref()?, RunState::Unknown),
                    ContainerState { terminated: Some(ended), .. } => {
                        let [reason, message] =
                            [&ended.reason, &ended.message].map(|text| text.clone().unwrap_or_default());
                        let [started_at, finished_at] =
                            [&ended.started_at, &ended.finished_at].map(|time| time.as_ref().map(|time| time.0));
                        (
                            ended.container_id.as_ref()?,
                            RunState::Exited(Exit { code: ended.exit_code, reason, message, started_at, finished_at }),
                        )
                    }
                    _ => return None,
                };
                let id = id.rsplit("://").next()?.to_owned();
                let name = container.name.clone();
                let attempt = attempt.try_into().ok()?;
                let image = container.image.clone();
                let image_ref = container.image_id.clone();
                Some(Run { id, name, attempt, state, removed: true, image, image_ref, ..Run::default() })
            };
            let current = run(&container.state, container.restart_count);
            let before = run(&container.last_state, container.restart_count - i32::from(current.is_some()));
            observed.runs.insert(container.name.clone(), current.into_iter().chain(before).collect());
        }
        observed
    }

    pub fn runs_of(&self, name: &str) -> &[Run] {
        self.runs.get(name).map_or(&[], Vec::as_slice)
    }

    pub fn latest(&self, name: &str) -> Option<&Run> {
        self.runs_of(name).first()
    }

    pub fn all_runs(&self) -> impl Iterator<Item = &Run> {
        self.runs.values().flatten()
    }

    pub fn presence(&self, sandbox_image: &str) -> Presence {
        let sandbox = self.sandboxes.iter().find(|sandbox| sandbox.ready && !sandbox.stopped).map(|sandbox| Process {
            id: sandbox.id.clone(),
            image: sandbox_image.into(),
            started_at: sandbox.created_at,
            pid: sandbox.pid.filter(|_| sandbox.cgroup.is_some()),
            cgroup: sandbox.cgroup.clone(),
            ..Process::default()
        });
        let running = self.runs.values().filter_map(|runs| runs.first()).filter_map(|run| {
            let (RunState::Running(started_at), Run { name, id, image, pid, cgroup, files, .. }) =
                (run.state.clone(), run.clone())
            else {
                return None;
            };
            Some(Process { name, id, image, started_at, pid, cgroup, log: files.into_iter().next()? })
        });
        let exited = self.all_runs().filter(|run| run.exit().is_some() && !run.removed).count();
        Presence { sandbox, containers: running.collect(), exited }
    }

    /// The sandbox in which containers may start: the newest, if it alone is ready and has the network that it should.
    pub fn usable_sandbox(&self, pod: &Pod) -> Option<&Sandbox> {
        let (newest, older) = self.sandboxes.split_first()?;
        let has_network =
            newest.host_network == pod.spec.host_network && (newest.host_network || !newest.ips.is_empty());
        (newest.ready && !newest.stopped && has_network && older.iter().all(|sandbox| !sandbox.ready)).then_some(newest)
    }

    /// Asks the runtime for details only of what has changed. The containers in `starting` stay as they were,
    /// because they do not count as started before their postStart hook has returned.
    pub async fn refresh(
        &mut self,
        runtime: &Runtime,
        uid: &str,
        starting: &[&str],
        markers: &Markers,
    ) -> Result<(), runtime::Error> {
        let (mut sandboxes, containers) =
            tokio::try_join!(runtime.sandboxes(Some(uid)), runtime.containers(Some(uid)))?;
        let mut next = Self::default();
        sandboxes.sort_by_key(|sandbox| {
            std::cmp::Reverse((sandbox.name.as_ref().map(|name| name.attempt), sandbox.created_at))
        });
        for listed in sandboxes {
            let ready = listed.state() == SandboxState::Ready;
            match self.sandboxes.iter().find(|known| known.id == listed.id && (known.ready || !ready)) {
                Some(known) => next.sandboxes.push(Sandbox { ready, ..known.clone() }),
                None => next.sandboxes.extend(inspect_sandbox(runtime, listed).await?),
            }
        }

        let mut runs = Vec::new();
        for listed in containers
            .into_iter()
            .filter(|listed| !listed.name.as_ref().is_some_and(|name| starting.contains(&name.name.as_str())))
        {
            match self.all_runs().find(|known| known.id == listed.id && !known.removed && known.is_in(listed.state())) {
                Some(known) => runs.push(known.clone()),
                None => runs.extend(inspect_container(runtime, listed).await?),
            }
        }
        for known in self.all_runs() {
            if starting.contains(&known.name.as_str()) {
                runs.push(known.clone());
            } else if known.state != RunState::Created && runs.iter().all(|run| run.id != known.id) {
                let exit = known.exit().cloned().unwrap_or_else(Exit::unseen);
                runs.push(Run { state: RunState::Exited(exit), removed: true, ..known.clone() });
            }
        }
        runs.sort_by_key(|run| std::cmp::Reverse((run.attempt, run.created_at)));
        for mut run in runs {
            // This process knows of its own stops even if their markers could not be written.
            let was_replaced = self.all_runs().any(|known| known.id == run.id && known.is_replaced());
            run.marker = if was_replaced { Some(Marker::Restart) } else { markers.get(&run.id).copied() };
            let of_name = next.runs.entry(run.name.clone()).or_default();
            if !run.removed || of_name.len() < RUNS_KEPT {
                of_name.push(run);
            }
        }
        next.sandboxes.shrink_to_fit();
        next.runs.values_mut().for_each(Vec::shrink_to_fit);
        *self = next;
        Ok(())
    }
}

async fn inspect_sandbox(runtime: &Runtime, listed: wire::Sandbox) -> Result<Option<Sandbox>, runtime::Error> {
    let ready = listed.state() == SandboxState::Ready;
    let attempt = listed.name.map_or(0, |name| name.attempt);
    let sandbox = Sandbox { id: listed.id, attempt, handler: listed.handler, ready, ..Sandbox::default() };
    if !ready {
        return Ok(Some(sandbox));
    }
    let Some(report) = runtime.sandbox(&sandbox.id, true).await? else { return Ok(None) };
    let status = report.status.unwrap_or_default();
    let network = status.network.unwrap_or_default();
    let ips = [network.ip].into_iter().chain(network.more_ips.into_iter().map(|ip| ip.value));
    let namespaces = status.linux.and_then(|linux| linux.isolation?.namespaces).unwrap_or_default();
    let pid = exits::pid_in(&report.info);
    Ok(Some(Sandbox {
        created_at: Timestamp::from_nanosecond(listed.created_at.into()).unwrap_or_default(),
        cgroup: pid.and_then(|pid| cgroup_of(pid, &sandbox.id)),
        host_network: namespaces.network() == Mode::Node,
        ips: ips.filter_map(|ip| Some(ip.parse::<IpAddr>().ok()?.to_canonical())).collect(),
        pid,
        ..sandbox
    }))
}

async fn inspect_container(runtime: &Runtime, listed: wire::Container) -> Result<Option<Run>, runtime::Error> {
    let Some(report) = runtime.container(&listed.id, listed.state() == State::Running).await? else { return Ok(None) };
    let status = report.status.unwrap_or_default();
    let time = |nanoseconds: i64| Timestamp::from_nanosecond(nanoseconds.into()).unwrap_or_default();
    let annotation = |key: &str| listed.annotations.get(key).map(String::as_str);
    let message_path = std::path::Path::new("/").join(annotation(labels::TERMINATION_MESSAGE_PATH).unwrap_or_default());
    let message_file = status
        .mounts
        .iter()
        .rfind(|mount| message_path == *mount.container_path)
        .map(|mount| PathBuf::from(&mount.host_path));
    let log = PathBuf::from(&status.log_path);

    // containerd makes the process first, and only then lets it run.
    let is_spoilt =
        status.message.starts_with("failed to create containerd task") && status.message.contains("context canceled");
    let state = match status.state() {
        State::Exited if is_spoilt => RunState::Created,
        State::Created => RunState::Created,
        State::Running => RunState::Running(time(status.started_at)),
        State::Unknown => RunState::Unknown,
        State::Exited => {
            let use_log = status.exit_code != 0
                && annotation(labels::TERMINATION_MESSAGE_POLICY) == Some("FallbackToLogsOnError");
            let file = message_file.clone();
            let log = use_log.then(|| log.clone());
            let parts = [status.message.clone(), blocking(move || last_words(file, log)).await];
            RunState::Exited(Exit {
                code: status.exit_code,
                reason: status.reason.clone(),
                message: parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(": "),
                started_at: Some(time(status.started_at)),
                finished_at: Some(time(status.finished_at)),
            })
        }
    };
    let parting = annotation(labels::PRE_STOP).and_then(|hook| serde_json::from_str(hook).ok()).map(|hook| {
        let mut container = Box::<Container>::default();
        container.lifecycle.pre_stop = Some(hook);
        container.ports =
            annotation(labels::PORTS).and_then(|ports| serde_json::from_str(ports).ok()).unwrap_or_default();
        container
    });
    let name = listed.name.clone().unwrap_or_default();
    let pid = exits::pid_in(&report.info);
    Ok(Some(Run {
        name: name.name,
        attempt: name.attempt,
        state,
        removed: false,
        is_spoilt,
        marker: None,
        hash: annotation(labels::HASH).map(Into::into),
        back_off: seconds(annotation(labels::BACK_OFF).and_then(|text| text.parse().ok()).unwrap_or(0)),
        created_at: time(status.created_at),
        image: status.image.map(|name| name.image).unwrap_or_default(),
        image_ref: status.image_ref,
        user: status.user.and_then(|user| user.linux),
        pid,
        cgroup: pid.and_then(|pid| cgroup_of(pid, &listed.id)),
        size: status.resources.and_then(|resources| resources.linux).as_ref().map(Size::of),
        parting,
        files: [log].into_iter().chain(message_file).collect(),
        id: listed.id,
        sandbox_id: listed.sandbox_id,
    }))
}

/// What a container wrote to its termination message file, else the end of `log`.
fn last_words(file: Option<PathBuf>, log: Option<PathBuf>) -> String {
    let written = file.and_then(|file| files::read_tail(&file, MAX_MESSAGE).ok()).filter(|text| !text.is_empty());
    let text = written.or_else(|| logs::last_words(&log?, LOG_FALLBACK.0, LOG_FALLBACK.1).ok());
    String::from_utf8_lossy(&text.unwrap_or_default()).into_owned()
}
