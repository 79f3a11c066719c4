//! The errors of generating a sandbox's or a container's configuration. Their texts appear in the pod's status.

use std::io;

use keelet_model::DownwardApiError;

use super::env_file::EnvFileError;
use crate::client;
use crate::client::objects::{self, Kind};
use crate::resources::ApplyError;

/// Why a sandbox or a container cannot be configured.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Host(#[from] io::Error),
    #[error(transparent)]
    Object(#[from] objects::Error),
    /// The runtime has refused the sandbox, with this message.
    #[error("{0}")]
    RunPodSandbox(String),
    #[error("cannot read RuntimeClass {name:?}: {cause}")]
    RuntimeClass { name: String, cause: client::Error },
    #[error("hostUsers: false needs a runtime that supports user namespaces, such as containerd 2 with runc 1.2")]
    UserNamespacesUnsupported,
    #[error("setHostnameAsFQDN: {0} is longer than the kernel's 64 characters")]
    FqdnTooLong(String),
    #[error("{cause} (pod: \"{pod}\", container: {container})")]
    RunAsNonRoot { cause: NonRootViolation, pod: String, container: String },
    #[error("the environment variable {0} holds a NUL byte")]
    NulInVariable(String),
    #[error("couldn't find key {key} in {kind:?} {namespace}/{name}")]
    MissingKey { key: String, kind: Kind, namespace: String, name: String },
    #[error(transparent)]
    DownwardApi(#[from] DownwardApiError),
    #[error("couldn't find key {key} in file {path} of volume {volume}")]
    MissingFileKey { key: String, path: String, volume: String },
    #[error("couldn't parse env file {path} of volume {volume}: {cause}")]
    EnvFile { path: String, volume: String, cause: EnvFileError },
    #[error("volumeMount {name:?} of container {container:?}: {cause}")]
    VolumeMount { name: String, container: String, cause: VolumeError },
    #[error("volumeDevice {name:?}: {cause}")]
    VolumeDevice { name: String, cause: VolumeError },
    #[error("{0}")]
    ResourceManager(ApplyError),
    #[error("the start was called off")]
    Cancelled,
}

/// How a container fails the check of `runAsNonRoot`.
#[derive(Debug, thiserror::Error)]
pub enum NonRootViolation {
    #[error("container's runAsUser breaks non-root policy")]
    RunAsUserIsRoot,
    #[error("container has runAsNonRoot and image has non-numeric user ({0}), cannot verify user is non-root")]
    NonNumericImageUser(String),
    #[error("container has runAsNonRoot and image will run as root")]
    ImageUserIsRoot,
}

/// Why a `volumeMount` or a `volumeDevice` cannot be honoured.
#[derive(Debug, thiserror::Error)]
pub enum VolumeError {
    #[error("the volume is not ready")]
    NotReady,
    #[error("devicePath must be absolute")]
    RelativeDevicePath,
    #[error("recursiveReadOnly: Enabled needs readOnly and a runtime that supports it, such as containerd 2")]
    RecursiveReadOnlyUnsupported,
    #[error("subPathExpr is missing a value for {}", .0.join(", "))]
    MissingVariables(Vec<String>),
    #[error("failed to prepare subPath: {0}")]
    SubPath(io::Error),
    #[error("an image volume needs a runtime that supports it, such as containerd 2.1 or CRI-O")]
    ImageUnsupported,
    #[error("a subPath of an image volume needs containerd 2.2; upgrade it, or mount the whole image")]
    ImageSubPathUnsupported,
    #[error("the subPath {0:?} must be relative and must not contain '..'")]
    EscapingSubPath(String),
}
