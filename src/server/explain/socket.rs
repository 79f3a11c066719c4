//! Listens on the socket, and answers each request with the report that it asks for.

use std::fmt::Display;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use keelet_host::{IoContext, files};
use serde::Serialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{sleep, timeout};

use super::explainer::Explainer;
use super::node::NodeReport;
use super::pod::PodReport;
use super::protocol::{ExplainRequest, ExplainResponse, TIMEOUT, socket_path};
use crate::supervisor;

const MAX_REQUEST_BYTES: u64 = 4 << 10;

#[derive(Debug, thiserror::Error)]
enum ExplainError {
    #[error("{0:?} is neither NAMESPACE/POD nor service/NAMESPACE/NAME")]
    MalformedSubject(String),
    #[error("this node knows no pod {0:?}; `keelet explain` shows what it waits for")]
    UnknownPod(String),
    #[error("{0}")]
    Proxier(Box<dyn std::error::Error + Send + Sync>),
    #[error(transparent)]
    Json(#[from] serde_json::Error),
}

/// Replaces any socket at the path with one that only root can use, and starts a task that serves it.
pub fn serve(explainer: Arc<Explainer>) -> io::Result<()> {
    let socket = socket_path(&explainer.config.paths.root);
    files::remove_file(&socket)?;
    let listener = UnixListener::bind(&socket).on("listen on", &socket)?;
    files::set_mode(&socket, 0o600)?;
    supervisor::spawn_vital("explain socket", async move {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => {
                    let connection = timeout(TIMEOUT, serve_connection(explainer.clone(), stream));
                    supervisor::spawn_isolated("explain request", connection);
                }
                Err(_) => sleep(Duration::from_secs(1)).await,
            }
        }
    });
    Ok(())
}

async fn serve_connection(explainer: Arc<Explainer>, mut stream: UnixStream) -> io::Result<()> {
    let mut request = Vec::new();
    (&mut stream).take(MAX_REQUEST_BYTES).read_to_end(&mut request).await?;
    let response = match report(&explainer, serde_json::from_slice(&request)?).await {
        Ok(report) => ExplainResponse::Report(report),
        Err(error) => ExplainResponse::Error(error.to_string()),
    };
    stream.write_all(&serde_json::to_vec(&response)?).await
}

async fn report(explainer: &Explainer, request: ExplainRequest) -> Result<String, ExplainError> {
    let ExplainRequest { subject, as_json } = request;
    match subject.split('/').collect::<Vec<_>>()[..] {
        [""] => render(&NodeReport::new(explainer), as_json),
        ["service" | "svc", namespace, name] => {
            let explanation = explainer.proxier.explain(namespace, name).await;
            render(&explanation.map_err(|error| ExplainError::Proxier(error.into()))?, as_json)
        }
        [namespace, name] | ["pod", namespace, name] => {
            let snapshot = explainer.pods.find(namespace, name);
            render(&PodReport::new(&snapshot.ok_or_else(|| ExplainError::UnknownPod(subject.clone()))?), as_json)
        }
        _ => Err(ExplainError::MalformedSubject(subject.clone())),
    }
}

fn render(report: &(impl Serialize + Display), as_json: bool) -> Result<String, ExplainError> {
    Ok(if as_json { serde_json::to_string_pretty(report)? + "\n" } else { report.to_string() })
}
