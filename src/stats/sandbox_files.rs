//! Finds the files that the runtime creates for a sandbox and mounts, writable, into its containers.

use std::path::PathBuf;

use serde::Deserialize;

use crate::runtime::cri::ContainerStatusResponse;

const DESTINATIONS: [&str; 2] = ["/etc/hostname", "/etc/resolv.conf"];

/// The part of a verbose container status that containerd and CRI-O fill alike.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Info {
    runtime_spec: RuntimeSpec,
}

#[derive(Deserialize)]
struct RuntimeSpec {
    mounts: Vec<Mount>,
}

#[derive(Deserialize)]
struct Mount {
    destination: String,
    #[serde(default)]
    source: PathBuf,
}

/// Returns the files' paths on the node. A volume that is mounted in the place of one is left out.
pub fn host_paths(response: &ContainerStatusResponse) -> Vec<PathBuf> {
    let info = response.info.get("info").and_then(|text| serde_json::from_str::<Info>(text).ok());
    let volumes = || response.status.iter().flat_map(|status| &status.mounts);
    let is_sandbox_file = |mount: &Mount| {
        DESTINATIONS.contains(&mount.destination.as_str())
            && volumes().all(|volume| volume.container_path != mount.destination)
    };
    info.into_iter()
        .flat_map(|info| info.runtime_spec.mounts)
        .filter(is_sandbox_file)
        .map(|mount| mount.source)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::cri;

    #[test]
    fn a_volume_is_not_taken_for_the_sandboxs_file() {
        let mount = |destination, source| serde_json::json!({"destination": destination, "source": source});
        let mounts = [mount("/proc", "proc"), mount("/etc/hostname", "/s/hostname"), mount("/etc/resolv.conf", "/v")];
        let volume = cri::Mount { container_path: "/etc/resolv.conf".into(), ..Default::default() };
        let response = ContainerStatusResponse {
            status: Some(cri::ContainerStatus { mounts: vec![volume], ..Default::default() }),
            info: [("info".into(), serde_json::json!({"runtimeSpec": {"mounts": mounts}}).to_string())].into(),
        };
        assert_eq!(host_paths(&response), [PathBuf::from("/s/hostname")]);
        assert!(host_paths(&ContainerStatusResponse::default()).is_empty());
    }
}
