//! Serves gRPC on a Unix socket, for the plugins and monitoring agents that call the node.

mod authority;
#[cfg(test)]
mod tests;

use std::convert::Infallible;
use std::io;
use std::path::Path;
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::response::IntoResponse;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use keelet_host::{IoContext, files};
use tokio::net::UnixListener;
use tower::Service;
use tracing::{debug, warn};

use crate::supervisor;

/// Serves a server that `tonic-prost-build` has generated, which answers unknown methods itself.
///
/// It replaces any socket at that path, and creates a missing directory so that only root can enter it.
pub fn serve<S>(socket: &Path, server: S) -> io::Result<()>
where
    S: Service<Request, Error = Infallible> + Clone + Send + Sync + 'static,
    S::Response: IntoResponse,
    S::Future: Send + 'static,
{
    // The router erases the server's type, so that the binary holds only one copy of the HTTP/2 server.
    listen(socket, Router::new().fallback_service(server))
}

fn listen(socket: &Path, routes: Router) -> io::Result<()> {
    files::make_parent_dirs(socket, 0o750)?;
    files::remove_file(socket)?;
    let listener = UnixListener::bind(socket).on("listen on", socket)?;
    supervisor::spawn_vital("gRPC listener", async move {
        loop {
            let (from_client, to_client) = match listener.accept().await {
                Ok((stream, _)) => stream.into_split(),
                Err(error) => {
                    warn!(%error, "cannot accept a connection");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                    continue;
                }
            };
            let stream = TokioIo::new(tokio::io::join(authority::rewrite(from_client), to_client));
            let service = TowerToHyperService::new(routes.clone());
            supervisor::spawn_isolated("gRPC connection", async move {
                if let Err(error) = http2::Builder::new(TokioExecutor::new()).serve_connection(stream, service).await {
                    debug!(%error, "a gRPC connection ended badly");
                }
            });
        }
    });
    Ok(())
}
