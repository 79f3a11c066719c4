//! Unary gRPC on a Unix socket, for the plugins and monitors that call the node.

mod authority;

use std::io;
use std::path::Path;
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::routing::{MethodRouter, post};
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use keelet_host::{IoContext, files};
use prost::Message;
use tokio::net::UnixListener;
use tonic::Status;
use tracing::{debug, warn};

use crate::supervisor;

/// Replaces whatever socket is there. Only root can reach it.
pub fn serve(socket: &Path, routes: Router) -> io::Result<()> {
    files::make_dirs(&socket.with_file_name(""), 0o750)?;
    files::remove_file(socket)?;
    let listener = UnixListener::bind(socket).on("listen on", socket)?;
    let routes = routes.fallback(async || Status::unimplemented("unknown method").into_http::<axum::body::Body>());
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
            let stream = TokioIo::new(tokio::io::join(authority::mended(from_client), to_client));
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

pub fn method<Q, A, F>(answer: impl Fn(Q) -> F + Clone + Send + Sync + 'static) -> MethodRouter
where
    Q: Message + Default + 'static,
    A: Message + 'static,
    F: Future<Output = Result<A, Status>> + Send + 'static,
{
    post(async move |request: Request| {
        let service = tower::service_fn(move |question: tonic::Request<Q>| {
            futures::TryFutureExt::map_ok(answer(question.into_inner()), tonic::Response::new)
        });
        tonic::server::Grpc::new(tonic_prost::ProstCodec::<A, Q>::default()).unary(service, request).await
    })
}
