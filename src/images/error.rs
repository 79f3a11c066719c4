//! Why a container cannot have its image.

use super::pull_manager;
use super::pull_outcome::PullError;
use super::reference::ReferenceError;

pub const ERR_IMAGE_PULL: &str = "ErrImagePull";
pub const IMAGE_PULL_BACK_OFF: &str = "ImagePullBackOff";

/// Each variant is one reason of a container's `waiting` state, and its text is the message of that state.
#[derive(Debug, thiserror::Error)]
pub enum ImageError {
    #[error("Failed to parse image name {image:?}: {cause}")]
    InvalidName { image: String, cause: ReferenceError },
    #[error("Failed to inspect image {image:?}: {cause}")]
    Inspect { image: String, cause: pull_manager::Error },
    #[error("Container image {image:?} is not present with pull policy of Never")]
    NeverPull { image: String },
    #[error("Back-off pulling image {image:?}: {ERR_IMAGE_PULL}: {last_failure}")]
    BackOff { image: String, last_failure: String },
    #[error(transparent)]
    Pull(PullError),
}

impl ImageError {
    /// The reason that the kubelet gives in the container's status.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::InvalidName { .. } => "InvalidImageName",
            Self::Inspect { .. } => "ImageInspectError",
            Self::NeverPull { .. } => "ErrImageNeverPull",
            Self::BackOff { .. } => IMAGE_PULL_BACK_OFF,
            Self::Pull(_) => ERR_IMAGE_PULL,
        }
    }
}
