//! Asks the runtime what it has of one pod.

use std::net::IpAddr;
use std::path::PathBuf;

use jiff::Timestamp;
use keelet_host::process::cgroup_of;
use keelet_host::{blocking, files};
use keelet_model::{Container, Pod, seconds};

use crate::pod::observed_state::{
    ActuatedResources, Exit, Instance, InstanceState, Markers, Observation, ObservedState, Sandbox,
};
use crate::resources::CgroupManager;
use crate::runtime::cri::{ContainerState, NamespaceMode, PodSandboxState};
use crate::runtime::{self, Runtime, cri, exits, labels, logs};

const MAX_MESSAGE: u64 = 4 << 10;
/// The most lines and bytes of a log that stand in for a termination message.
const LOG_FALLBACK: (u64, usize) = (80, 2 << 10);

/// Asks for details only of what differs from `known`, and for none of the containers named in `starting`.
pub async fn observe(
    runtime: &Runtime,
    uid: &str,
    known: &ObservedState,
    starting: &[String],
    markers: Markers,
) -> Result<Observation, runtime::Error> {
    let (mut sandboxes, containers) =
        tokio::try_join!(runtime.list_sandboxes(Some(uid)), runtime.list_containers(Some(uid)))?;
    let mut observation = Observation { markers, ..Observation::default() };
    sandboxes.sort_by_key(|sandbox| {
        std::cmp::Reverse((sandbox.metadata.as_ref().map(|metadata| metadata.attempt), sandbox.created_at))
    });
    for listed in sandboxes {
        let ready = listed.state() == PodSandboxState::SandboxReady;
        match known.sandboxes.iter().find(|known| known.id == listed.id && (known.ready || !ready)) {
            Some(known) => observation.sandboxes.push(Sandbox { ready, ..known.clone() }),
            None => observation.sandboxes.extend(inspect_sandbox(runtime, listed).await?),
        }
    }
    for listed in containers {
        if listed.metadata.as_ref().is_some_and(|metadata| starting.contains(&metadata.name)) {
            continue;
        }
        match known.all_instances().find(|known| known.id == listed.id && !known.removed && known.is_in(listed.state()))
        {
            Some(known) => observation.instances.push(known.clone()),
            None => observation.instances.extend(inspect_container(runtime, listed).await?),
        }
    }
    Ok(observation)
}

/// Finds the cgroups of what runs without a known process. A runtime need not give one, since verbose status is no part
/// of CRI's contract.
pub fn find_cgroups(observation: &mut Observation, cgroups: &CgroupManager, pod: &Pod) {
    for sandbox in observation.sandboxes.iter_mut().filter(|sandbox| sandbox.ready && sandbox.cgroup.is_none()) {
        sandbox.cgroup = cgroups.find_container(pod, &sandbox.id);
    }
    for instance in observation.instances.iter_mut().filter(|instance| instance.is_alive() && instance.cgroup.is_none())
    {
        instance.cgroup = cgroups.find_container(pod, &instance.id);
    }
}

async fn inspect_sandbox(runtime: &Runtime, listed: cri::PodSandbox) -> Result<Option<Sandbox>, runtime::Error> {
    let ready = listed.state() == PodSandboxState::SandboxReady;
    let attempt = listed.metadata.map_or(0, |name| name.attempt);
    let sandbox = Sandbox { id: listed.id, attempt, handler: listed.runtime_handler, ready, ..Sandbox::default() };
    if !ready {
        return Ok(Some(sandbox));
    }
    let Some(report) = runtime.sandbox_status(&sandbox.id, true).await? else { return Ok(None) };
    let status = report.status.unwrap_or_default();
    let network = status.network.unwrap_or_default();
    let ips = [network.ip].into_iter().chain(network.additional_ips.into_iter().map(|more| more.ip));
    let namespaces = status.linux.and_then(|linux| linux.namespaces?.options).unwrap_or_default();
    let pid = exits::pid_in(&report.info);
    Ok(Some(Sandbox {
        created_at: Timestamp::from_nanosecond(listed.created_at.into()).unwrap_or_default(),
        cgroup: pid.and_then(|pid| cgroup_of(pid, &sandbox.id)),
        host_network: namespaces.network() == NamespaceMode::Node,
        ips: ips.filter_map(|ip| Some(ip.parse::<IpAddr>().ok()?.to_canonical())).collect(),
        pid,
        ..sandbox
    }))
}

async fn inspect_container(runtime: &Runtime, listed: cri::Container) -> Result<Option<Instance>, runtime::Error> {
    let Some(report) = runtime.container_status(&listed.id, listed.state() == ContainerState::ContainerRunning).await?
    else {
        return Ok(None);
    };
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
    let start_was_aborted =
        status.message.starts_with("failed to create containerd task") && status.message.contains("context canceled");
    let state = match status.state() {
        ContainerState::ContainerExited if start_was_aborted => InstanceState::Created,
        ContainerState::ContainerCreated => InstanceState::Created,
        ContainerState::ContainerRunning => InstanceState::Running(time(status.started_at)),
        ContainerState::ContainerUnknown => InstanceState::Unknown,
        ContainerState::ContainerExited => {
            let use_log = status.exit_code != 0
                && annotation(labels::TERMINATION_MESSAGE_POLICY) == Some("FallbackToLogsOnError");
            let file = message_file.clone();
            let log = use_log.then(|| log.clone());
            let parts = [status.message.clone(), blocking(move || termination_message(file, log)).await];
            InstanceState::Exited(Exit {
                code: status.exit_code,
                reason: status.reason.clone(),
                message: parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(": "),
                started_at: Some(time(status.started_at)),
                finished_at: Some(time(status.finished_at)),
            })
        }
    };
    let pre_stop_spec = annotation(labels::PRE_STOP).and_then(|hook| serde_json::from_str(hook).ok()).map(|hook| {
        let mut container = Box::<Container>::default();
        container.lifecycle.pre_stop = Some(hook);
        container.ports =
            annotation(labels::PORTS).and_then(|ports| serde_json::from_str(ports).ok()).unwrap_or_default();
        container
    });
    let name = listed.metadata.clone().unwrap_or_default();
    let pid = exits::pid_in(&report.info);
    Ok(Some(Instance {
        name: name.name,
        attempt: name.attempt,
        state,
        removed: false,
        start_was_aborted,
        marker: None,
        hash: annotation(labels::HASH).map(Into::into),
        back_off: seconds(annotation(labels::BACK_OFF).and_then(|text| text.parse().ok()).unwrap_or(0)),
        created_at: time(status.created_at),
        image: status.image.map(|name| name.image).unwrap_or_default(),
        image_ref: status.image_ref,
        user: status.user.and_then(|user| user.linux),
        pid,
        cgroup: pid.and_then(|pid| cgroup_of(pid, &listed.id)),
        size: status.resources.and_then(|resources| resources.linux).as_ref().map(ActuatedResources::of),
        pre_stop_spec,
        files: [log].into_iter().chain(message_file).collect(),
        id: listed.id,
        sandbox_id: listed.pod_sandbox_id,
    }))
}

/// What a container wrote to its termination message file, else the end of `log`.
fn termination_message(file: Option<PathBuf>, log: Option<PathBuf>) -> String {
    let written = file.and_then(|file| files::read_tail(&file, MAX_MESSAGE).ok()).filter(|text| !text.is_empty());
    let text = written.or_else(|| logs::read_tail(&log?, LOG_FALLBACK.0, LOG_FALLBACK.1).ok());
    String::from_utf8_lossy(&text.unwrap_or_default()).into_owned()
}
