//! Why a CSI driver or volume cannot be used, other than for a failed call.

use crate::volume::error::Error;

/// A problem that keelet itself has found with a driver or a volume.
#[derive(Debug, thiserror::Error)]
pub enum CsiError {
    #[error("{0:?} is not a valid name for a CSI driver")]
    InvalidDriverName(String),
    #[error("CSI driver {0} has not registered on this node")]
    NotRegistered(String),
    #[error("keelet speaks CSI 1, and the driver {0:?}")]
    UnsupportedVersions(Vec<String>),
    #[error("NodeGetInfo returned no node ID")]
    NoNodeId,
    #[error("the driver's topology contradicts the Node's label {key}={value}")]
    TopologyConflict { key: String, value: String },
    #[error("it needs a CSIDriver {driver} with {mode} among its volumeLifecycleModes")]
    LifecycleMode { driver: String, mode: &'static str },
    #[error("a node cannot attach CSI volumes; set enableControllerAttachDetach")]
    CannotAttach,
    #[error("VolumeAttachment {0} is not attached, or is being deleted")]
    NotAttached(String),
    #[error("the key {0:?} of its Secret is not UTF-8, which CSI demands")]
    SecretNotUtf8(String),
    #[error("PersistentVolume {0} is not a CSI volume")]
    NotCsi(String),
}

impl From<CsiError> for Error {
    fn from(error: CsiError) -> Self {
        Self::Plugin(Box::new(error))
    }
}
