//! `/logs/`: the files in the node's `/var/log`.

use std::io;
use std::path::{Path, PathBuf};

use axum::body::Body;
use axum::extract;
use axum::extract::{RawQuery, State};
use axum::response::{Html, IntoResponse, Response};
use http::StatusCode;
use http::header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use keelet_host::{blocking, files};
use tokio_util::io::ReaderStream;
use url::form_urlencoded::byte_serialize;

use super::Backend;
use super::routes::Refusal;

const ROOT: &str = "/var/log";

pub async fn get(
    State(backend): State<Backend>,
    path: Option<extract::Path<String>>,
    RawQuery(query): RawQuery,
) -> Result<Response, Refusal> {
    if query.is_some_and(|query| query.split('&').any(|pair| pair.starts_with("query="))) {
        return Err((StatusCode::BAD_REQUEST, "keelet does not support log queries; name a file".into()));
    }
    let wanted = Path::new(ROOT).join(path.as_deref().map_or("", |path| path.trim_start_matches('/')));
    let reply = blocking(move || open(&wanted, &backend.config.paths.pod_logs)).await;
    reply.map_err(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => (StatusCode::FORBIDDEN, error.to_string()),
        _ => (StatusCode::NOT_FOUND, "404 page not found\n".into()),
    })
}

/// A pod that mounts /var/log can plant a symlink there, so one is followed only to another log.
fn open(wanted: &Path, pod_logs: &Path) -> io::Result<Response> {
    let roots: Vec<PathBuf> = [Path::new(ROOT), pod_logs].iter().filter_map(|root| root.canonicalize().ok()).collect();
    let pinned =
        rustix::fs::open(wanted, rustix::fs::OFlags::PATH | rustix::fs::OFlags::CLOEXEC, rustix::fs::Mode::empty())?;
    let path = PathBuf::from(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&pinned)));
    let real = path.read_link()?;
    let kind = path.metadata()?.file_type();
    if !roots.iter().any(|root| real.starts_with(root)) || !(kind.is_dir() || kind.is_file()) {
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, format!("that is not a file in {ROOT}")));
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
