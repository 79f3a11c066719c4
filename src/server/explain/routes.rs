//! `/keelet/explain`, from which `kubectl keelet` gets the reports through the API server.

use std::collections::HashMap;
use std::sync::Arc;

use axum::Router;
use axum::extract::{Path, Query, State};
use axum::response::IntoResponse;
use axum::routing::get;
use http::StatusCode;
use http::header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};

use super::explainer::Explainer;
use super::report::ExplainError;
use crate::server::error::HttpError;

/// The caller has to put authentication in front of them.
pub fn routes(explainer: Arc<Explainer>) -> Router {
    Router::new()
        .route("/keelet/explain", get(explain))
        .route("/keelet/explain/{*subject}", get(explain))
        .with_state(explainer)
}

async fn explain(
    State(explainer): State<Arc<Explainer>>,
    subject: Option<Path<String>>,
    Query(query): Query<HashMap<String, String>>,
) -> Result<impl IntoResponse, HttpError> {
    let as_json = query.get("output").is_none_or(|format| format != "text");
    let report = explainer.report(&subject.map(|path| path.0).unwrap_or_default(), as_json).await.map_err(|error| {
        let status = match error {
            ExplainError::MalformedSubject(_) => StatusCode::BAD_REQUEST,
            ExplainError::UnknownPod(_) | ExplainError::Proxier(_) => StatusCode::NOT_FOUND,
            ExplainError::Json(_) => StatusCode::INTERNAL_SERVER_ERROR,
        };
        HttpError::new(status, error)
    })?;
    let format = if as_json { "application/json" } else { "text/plain; charset=utf-8" };
    Ok(([(CONTENT_TYPE, format), (X_CONTENT_TYPE_OPTIONS, "nosniff")], report))
}
