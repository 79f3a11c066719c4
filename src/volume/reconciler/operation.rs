//! The operations that the reconciler chooses from, and the layers of a volume that they set up and tear down.

use std::sync::Arc;

use crate::volume::error::Conflict;
use crate::volume::mount_request::MountRequest;
use crate::volume::spec::PodVolume;

/// The layers of a volume that its pods share. They are set up in this order, and torn down in reverse.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Eq, Ord)]
pub enum Layer {
    None,
    Recorded,
    /// The volume is listed in the Node's `volumesInUse`.
    InUse,
    Attached,
    /// The device is mapped or logged in to, and has its global mount.
    DeviceMounted,
}

impl Layer {
    const ALL: [Self; 5] = [Self::None, Self::Recorded, Self::InUse, Self::Attached, Self::DeviceMounted];

    pub fn above(self) -> Option<Self> {
        Self::ALL.get(self as usize + 1).copied()
    }

    pub fn below(self) -> Self {
        Self::ALL[(self as usize).saturating_sub(1)]
    }
}

/// One piece of work on a volume, which succeeds or fails as a whole.
#[derive(Clone)]
pub enum Operation {
    /// Writes the volume's record, with this pod in it.
    Record(Arc<MountRequest>),
    SetUp(Layer, Arc<MountRequest>),
    Mount(Arc<MountRequest>),
    /// Expands, repairs or publishes again a volume that running containers are using.
    Refresh(Arc<MountRequest>),
    /// Only tells the pod why it has to wait.
    Refuse(Arc<MountRequest>, Conflict),
    Unmount(PodVolume),
    TearDown(Layer),
}

impl Operation {
    pub fn request(&self) -> Option<&Arc<MountRequest>> {
        match self {
            Self::Record(request)
            | Self::SetUp(_, request)
            | Self::Mount(request)
            | Self::Refresh(request)
            | Self::Refuse(request, _) => Some(request),
            Self::Unmount(_) | Self::TearDown(_) => None,
        }
    }

    /// Returns the pod's mount that the operation is for, if there is one.
    pub fn pod_volume(&self) -> Option<PodVolume> {
        match self {
            Self::Unmount(pod_volume) => Some(pod_volume.clone()),
            other => other.request().map(|request| request.pod_volume()),
        }
    }
}
