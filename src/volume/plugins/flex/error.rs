//! How a FlexVolume driver, or a call to one, can fail.

use std::path::PathBuf;

use crate::volume::error::Error;

/// A problem with a driver, or with one of its replies.
#[derive(Debug, thiserror::Error)]
pub enum FlexError {
    #[error("FlexVolume driver {driver} is not installed at {}", path.display())]
    NotInstalled { driver: String, path: PathBuf },
    #[error("FlexVolume driver {driver} does not support init")]
    NoInit { driver: String },
    #[error("{action} of FlexVolume driver {driver} {problem}")]
    Call { action: &'static str, driver: String, problem: CallProblem },
    #[error("secret {secret:?} must have the type {driver}")]
    SecretType { secret: String, driver: String },
}

/// What was wrong with a driver's reply. Its text has had the Secrets removed.
#[derive(Debug, thiserror::Error)]
pub enum CallProblem {
    #[error("reported Success, but did not exit with 0")]
    ExitCode,
    #[error("printed no JSON object with a status: {0:?}")]
    NoStatus(String),
    #[error("failed: {0}")]
    Failed(String),
}

impl From<FlexError> for Error {
    fn from(error: FlexError) -> Self {
        Self::Plugin(Box::new(error))
    }
}
