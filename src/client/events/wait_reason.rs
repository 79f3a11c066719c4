//! The kinds of things that a pod can wait for, by which stuck pods are grouped and counted.

use serde::{Serialize, Serializer};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WaitReason {
    ApiServer,
    ContainerRuntime,
    PodNetwork,
    Image,
    Volume,
    Devices,
    ContainerConfig,
    CrashLoop,
    OomKilled,
    InitContainer,
    Hook,
    Probe,
    ReadinessGate,
    OtherPods,
    Resize,
    Teardown,
}

impl WaitReason {
    pub const ALL: [Self; 16] = [
        Self::ApiServer,
        Self::ContainerRuntime,
        Self::PodNetwork,
        Self::Image,
        Self::Volume,
        Self::Devices,
        Self::ContainerConfig,
        Self::CrashLoop,
        Self::OomKilled,
        Self::InitContainer,
        Self::Hook,
        Self::Probe,
        Self::ReadinessGate,
        Self::OtherPods,
        Self::Resize,
        Self::Teardown,
    ];

    /// The `reason` in `keelet explain -o json` and in the metric `keelet_stuck_pods`.
    pub fn name(self) -> String {
        match self {
            Self::OomKilled => "OOMKilled".into(),
            other => format!("{other:?}"),
        }
    }

    pub fn remedy(self) -> &'static str {
        match self {
            Self::ApiServer => "Check the API server, the node's way to it, and any webhook for pods",
            Self::ContainerRuntime => {
                "Read the log of the runtime and of the CNI plugin, and look for a shim that hangs"
            }
            Self::PodNetwork => "Install a CNI plugin, or look at its pod on this node",
            Self::Image => "Check the image's name and tag, the pod's imagePullSecrets, and the registry",
            Self::Volume => "Create the object that is missing, or look at the volume's driver and its storage",
            Self::Devices => "Look at the pod's ResourceClaims, and at their driver's pod on this node",
            Self::ContainerConfig => "Create the object or the key that is missing, or correct the pod's spec",
            Self::CrashLoop => "Read the container's last words: kubectl logs --previous",
            Self::OomKilled => "Raise the container's memory limit, or have it use less",
            Self::InitContainer => "Read the init container's log: kubectl logs -c NAME",
            Self::Hook => "Check that the hook ends",
            Self::Probe => "Check the probe's port, path or command, and read the container's log",
            Self::ReadinessGate => "Look at the controller that sets this condition",
            Self::OtherPods => "Look at those pods. They hold its ports or resources, or have its name",
            Self::Resize => "Make room on the node, or ask for a smaller size",
            Self::Teardown => "Mend what the cause names. keelet keeps trying, and forces nothing",
        }
    }
}

impl Serialize for WaitReason {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_names_every_reason() {
        let manual = include_str!("../../../docs/troubleshooting.md");
        for name in WaitReason::ALL.map(WaitReason::name) {
            assert!(manual.contains(&format!("`{name}`")), "{name}");
        }
    }
}
