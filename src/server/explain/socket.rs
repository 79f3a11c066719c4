//! Listens on the socket, and answers each request with the report that it asks for.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use keelet_host::{IoContext, files};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{sleep, timeout};

use super::explainer::Explainer;
use super::protocol::{ExplainRequest, ExplainResponse, TIMEOUT, socket_path};
use crate::supervisor;

const MAX_REQUEST_BYTES: u64 = 4 << 10;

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
    let ExplainRequest { subject, as_json } = serde_json::from_slice(&request)?;
    let response = match explainer.report(&subject, as_json).await {
        Ok(report) => ExplainResponse::Report(report),
        Err(error) => ExplainResponse::Error(error.to_string()),
    };
    stream.write_all(&serde_json::to_vec(&response)?).await
}
