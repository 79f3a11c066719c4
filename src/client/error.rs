//! How a request to the API server fails.

use http::StatusCode;
use keelet_host::with_causes;

/// The failure of a request to the API server.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// The server responded with a status code other than 2xx.
    #[error("{message}")]
    Refused { code: StatusCode, message: String },
    #[error("the API server is unreachable: {0}")]
    Unreachable(String),
    #[error("the API server's reply is malformed: {0}")]
    Malformed(String),
    /// The reflector goes on in JSON after this.
    #[error("{0}")]
    NeedsJson(String),
    #[error("there is no API server to ask, because keelet runs without --kubeconfig")]
    Standalone,
}

impl Error {
    /// Whether the server responded with this status code.
    pub fn is(&self, wanted: StatusCode) -> bool {
        matches!(self, Self::Refused { code, .. } if *code == wanted)
    }

    /// Whether the same request may well succeed later.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Refused { code, .. } => code.is_server_error() || *code == StatusCode::TOO_MANY_REQUESTS,
            other => matches!(other, Self::Unreachable(_)),
        }
    }

    pub(super) fn unreachable(cause: &(dyn std::error::Error + 'static)) -> Self {
        Self::Unreachable(with_causes(cause))
    }
}
