//! What a pull ends with.

use std::time::Duration;

use tokio::time::Instant;

use super::pull_manager;
use crate::runtime::{self, cri};

/// An image that has been pulled and recorded.
pub struct Pulled {
    pub image: cri::Image,
    /// The time of the pull, without the wait for other pulls.
    pub took: Duration,
    pub requested_at: Instant,
    pub ended_at: Instant,
}

/// Why a pull has not brought its image.
#[derive(Debug, thiserror::Error)]
pub enum PullError {
    /// It holds the runtime's message for each attempt, without repeats.
    #[error("{}", .0.join("; "))]
    AllAttemptsFailed(Vec<String>),
    #[error("the image was removed right after its pull")]
    Removed,
    #[error(transparent)]
    Records(#[from] pull_manager::Error),
    #[error(transparent)]
    Runtime(#[from] runtime::Error),
}
