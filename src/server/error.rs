//! The response to a request that has failed.

use axum::response::{IntoResponse, Response};
use http::StatusCode;

use crate::runtime;

/// A status code with a plain-text body, which `kubectl` shows to its user.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct HttpError {
    pub status: StatusCode,
    pub message: String,
}

impl HttpError {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string() }
    }
}

impl From<runtime::Error> for HttpError {
    fn from(error: runtime::Error) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, error)
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        (self.status, self.message).into_response()
    }
}
