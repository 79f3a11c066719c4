//! `/logs/`, which serves the files in the node's `/var/log`.

use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use axum::body::Body;
use axum::extract;
use axum::extract::{RawQuery, State};
use axum::response::{Html, IntoResponse, Response};
use http::StatusCode;
use http::header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use keelet_host::{blocking, files};
use rustix::fs::{Mode, OFlags};
use tokio_util::io::ReaderStream;
use url::form_urlencoded::byte_serialize;

use super::error::HttpError;
use super::state::ServerState;

const LOG_DIR: &str = "/var/log";

/// Serves a file, or the list of names in a directory.
pub async fn get(
    State(server): State<ServerState>,
    path: Option<extract::Path<String>>,
    RawQuery(query): RawQuery,
) -> Result<Response, HttpError> {
    if query.is_some_and(|query| query.split('&').any(|pair| pair.starts_with("query="))) {
        return Err(HttpError::new(StatusCode::BAD_REQUEST, "keelet does not support log queries; name a file"));
    }
    let requested = Path::new(LOG_DIR).join(path.as_deref().map_or("", |path| path.trim_start_matches('/')));
    let response = blocking(move || open(&requested, &server.config.paths.pod_logs)).await;
    response.map_err(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => HttpError::new(StatusCode::FORBIDDEN, error),
        _ => HttpError::new(StatusCode::NOT_FOUND, "404 page not found\n"),
    })
}

/// A pod that mounts /var/log can plant a symlink there, so one is followed only to another log.
fn open(requested: &Path, pod_logs: &Path) -> io::Result<Response> {
    let roots: Vec<PathBuf> =
        [Path::new(LOG_DIR), pod_logs].iter().filter_map(|root| root.canonicalize().ok()).collect();
    // The check and the read go through one descriptor, so that the file cannot be swapped between them.
    let descriptor = rustix::fs::open(requested, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let path = PathBuf::from(format!("/proc/self/fd/{}", descriptor.as_raw_fd()));
    let resolved = path.read_link()?;
    let kind = path.metadata()?.file_type();
    if !roots.iter().any(|root| resolved.starts_with(root)) || !(kind.is_dir() || kind.is_file()) {
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, format!("that is not a file in {LOG_DIR}")));
    }
    if kind.is_file() {
        let text = Body::from_stream(ReaderStream::new(tokio::fs::File::from_std(std::fs::File::open(&path)?)));
        return Ok(
            ([(CONTENT_TYPE, "text/plain; charset=utf-8"), (X_CONTENT_TYPE_OPTIONS, "nosniff")], text).into_response()
        );
    }
    let links = files::names_in(&path)?.into_iter().map(|name| {
        let slash = if path.join(&name).is_dir() { "/" } else { "" };
        let escaped = byte_serialize(name.as_bytes()).collect::<String>().replace('+', "%20");
        format!("<a href=\"{escaped}{slash}\">{escaped}{slash}</a>\n")
    });
    Ok(Html(format!("<!doctype html>\n<pre>\n{}</pre>\n", links.collect::<String>())).into_response())
}
