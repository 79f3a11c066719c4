//! Makes one gRPC call to a plugin's Unix socket, with a deadline.

use std::path::Path;
use std::time::Duration;

use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Response, Status};

use crate::transport::grpc_client;

const DEADLINE: Duration = Duration::from_secs(120);

/// Connects to `socket`, and lets `send` pass the message to a generated client.
///
/// Each call has a connection of its own, so an idle plugin costs nothing and a restarted one needs no reconnection.
pub async fn call<Q, A, F>(socket: &Path, message: Q, send: impl FnOnce(Channel, Request<Q>) -> F) -> Result<A, Status>
where
    F: Future<Output = Result<Response<A>, Status>>,
{
    let channel = channel(socket)?;
    grpc_client::call_within(DEADLINE, message, |request| send(channel, request)).await
}

/// Returns a channel that connects at its first call.
pub fn channel(socket: &Path) -> Result<Channel, Status> {
    let endpoint = Endpoint::from_shared(format!("unix://{}", socket.display()));
    let endpoint = endpoint.map_err(|error| Status::unavailable(error.to_string()))?;
    Ok(endpoint.origin(http::Uri::from_static("http://localhost")).connect_lazy())
}
