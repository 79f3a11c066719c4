//! Why a volume cannot be set up or torn down. The texts reach users in events.

use std::io;
use std::path::PathBuf;

use super::plugins::csi::client::CsiCallError;
use crate::client;
use crate::client::objects;

/// An error of any operation on a volume.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Object(#[from] objects::Error),
    #[error(transparent)]
    CsiCall(#[from] CsiCallError),
    /// One plugin's own error, whose type is in that plugin's folder.
    #[error(transparent)]
    Plugin(Box<dyn std::error::Error + Send + Sync>),
    #[error(transparent)]
    Conflict(#[from] Conflict),
    #[error("cannot {0}: {1}")]
    Api(String, client::Error),
    #[error("cannot get a token for the service account: {0}")]
    Token(client::Error),
    #[error("a token is due for renewal")]
    TokenRenewalDue,
    #[error(
        "no matching NodeSelectorTerms: the nodeAffinity of PersistentVolume {volume} excludes node {node}; \
         run the pod on a node that it selects"
    )]
    NodeAffinity { volume: String, node: String },
    /// A field of the pod, the claim or the volume cannot be used. The text names the field.
    #[error("{0}")]
    Invalid(String),
    #[error("keelet does not support {0} volumes; use a CSI driver for this storage")]
    Unsupported(String),
    #[error("nothing is mounted on {}", .0.display())]
    NotMounted(PathBuf),
    #[error("this pod has it read-only")]
    ExpandReadOnly,
    #[error("keelet panicked")]
    Panicked,
}

/// Why a pod has to wait until other pods have stopped using a volume.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Conflict {
    // Upstream's tests look for these words in the event.
    #[error("volume uses the ReadWriteOncePod access mode and is already in use by another pod")]
    ReadWriteOncePod,
    #[error("it is set up on this node with {0}, until its other pods have gone")]
    Mismatch(Mismatch),
    #[error("its disk or directory is in use as {other}, until that has gone")]
    Overlap { other: String },
    #[error("it is read-only on this node, until the pods that have it so have gone")]
    ReadOnly,
}

/// How a volume that is set up differs from what a further pod asks for.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Mismatch {
    #[error("another volumeMode")]
    VolumeMode,
    #[error("other settings")]
    Settings,
    #[error("another SELinux label")]
    SelinuxLabel,
}
