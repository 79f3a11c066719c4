//! `/logs/`, which serves the files in the node's `/var/log`, and on a query the logs of services.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use axum::body::Body;
use axum::extract;
use axum::extract::{RawQuery, State};
use axum::response::{Html, IntoResponse, Response};
use bytes::Bytes;
use futures::stream::{self, BoxStream, StreamExt};
use http::StatusCode;
use http::header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use keelet_config::{Config, Feature};
use keelet_host::systemd::journal;
use keelet_host::{blocking, files};
use rustix::fs::{Mode, OFlags};
use tokio_util::io::ReaderStream;
use url::form_urlencoded::byte_serialize;

use super::error::HttpError;
use super::log_query::{self, LogQuery};
use super::state::ServerState;

const LOG_DIR: &str = "/var/log";

/// Serves a file, or the list of names in a directory.
pub async fn get(
    State(server): State<ServerState>,
    path: Option<extract::Path<String>>,
    RawQuery(query): RawQuery,
) -> Result<Response, HttpError> {
    let config = server.config;
    let path = match log_query::parse(&query.unwrap_or_default())? {
        None => path.map(|path| path.0).unwrap_or_default(),
        Some(_) if !config.kubelet.enable_system_log_query || !config.is_enabled(Feature::NodeLogQuery) => {
            let remedy = "set enableSystemLogQuery, and before Kubernetes 1.36 the feature gate NodeLogQuery";
            return Err(HttpError::new(StatusCode::BAD_REQUEST, format!("log queries are turned off; {remedy}")));
        }
        Some(LogQuery::File(path)) => path,
        Some(LogQuery::Services { names, filters }) => return service_logs(config, names, filters).await,
    };
    let response = blocking(move || file_or_listing(&open(&path, &config.paths.pod_logs)?)).await;
    response.map_err(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => HttpError::new(StatusCode::FORBIDDEN, error),
        _ => HttpError::new(StatusCode::NOT_FOUND, "404 page not found\n"),
    })
}

/// A service that the journal does not know is looked for in the files that are named after it.
async fn service_logs(config: Arc<Config>, names: Vec<String>, filters: Vec<String>) -> Result<Response, HttpError> {
    let known = journal::services().await;
    let (in_journal, in_files): (Vec<_>, Vec<_>) = names.into_iter().partition(|name| known.contains(name));
    if !in_files.is_empty() && !filters.is_empty() {
        let message = format!("the journal has no service {}, and a log file takes no options", in_files.join(", "));
        return Err(HttpError::new(StatusCode::NOT_ACCEPTABLE, message));
    }
    let mut parts = Vec::new();
    if !in_journal.is_empty() {
        let (child, output) = journal::read(&in_journal, &filters)
            .map_err(|error| HttpError::new(StatusCode::INTERNAL_SERVER_ERROR, error))?;
        // The stream owns the child, which is thus killed when the client goes.
        parts.push(
            ReaderStream::new(output)
                .inspect(move |_| {
                    let _ = &child;
                })
                .boxed(),
        );
    }
    for name in in_files {
        let config = config.clone();
        parts.push(blocking(move || file_of_service(&name, &config.paths.pod_logs)).await);
    }
    Ok(text_response(Body::from_stream(stream::iter(parts).flatten())))
}

fn file_of_service(name: &str, pod_logs: &Path) -> BoxStream<'static, io::Result<Bytes>> {
    let candidates = [name.to_owned(), format!("{name}.log"), format!("{name}/{name}.log")];
    let found = candidates.iter().filter_map(|path| open(path, pod_logs).ok()).find(|log| path_of(log).is_file());
    match found.and_then(|log| read(&log).ok()) {
        Some(text) => text.boxed(),
        None => stream::iter([Ok(format!("\nlog not found for {name}\n").into())]).boxed(),
    }
}

/// A pod that mounts /var/log can plant a symlink there, so one is followed only to another log.
fn open(relative: &str, pod_logs: &Path) -> io::Result<OwnedFd> {
    let requested = Path::new(LOG_DIR).join(relative.trim_start_matches('/'));
    let roots: Vec<PathBuf> =
        [Path::new(LOG_DIR), pod_logs].iter().filter_map(|root| root.canonicalize().ok()).collect();
    // The check and the read go through one descriptor, so that the file cannot be swapped between them.
    let descriptor = rustix::fs::open(requested, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let path = path_of(&descriptor);
    let resolved = path.read_link()?;
    let kind = path.metadata()?.file_type();
    if !roots.iter().any(|root| resolved.starts_with(root)) || !(kind.is_dir() || kind.is_file()) {
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, format!("that is not a file in {LOG_DIR}")));
    }
    Ok(descriptor)
}

fn path_of(descriptor: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", descriptor.as_raw_fd()).into()
}

fn read(file: &OwnedFd) -> io::Result<ReaderStream<tokio::fs::File>> {
    Ok(ReaderStream::new(std::fs::File::open(path_of(file))?.into()))
}

fn text_response(text: Body) -> Response {
    ([(CONTENT_TYPE, "text/plain; charset=utf-8"), (X_CONTENT_TYPE_OPTIONS, "nosniff")], text).into_response()
}

fn file_or_listing(descriptor: &OwnedFd) -> io::Result<Response> {
    let path = path_of(descriptor);
    if path.is_file() {
        return Ok(text_response(Body::from_stream(read(descriptor)?)));
    }
    let links = files::names_in(&path)?.into_iter().map(|name| {
        let slash = if path.join(&name).is_dir() { "/" } else { "" };
        let escaped = byte_serialize(name.as_bytes()).collect::<String>().replace('+', "%20");
        format!("<a href=\"{escaped}{slash}\">{escaped}{slash}</a>\n")
    });
    Ok(Html(format!("<!doctype html>\n<pre>\n{}</pre>\n", links.collect::<String>())).into_response())
}
