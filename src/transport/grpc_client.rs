//! Deadlines for the calls of generated gRPC clients.

use std::time::Duration;

use tokio::time::Instant;
use tonic::{Request, Response, Status};

/// The largest response that a client decodes. A busy node's list of containers outgrows gRPC's usual 4 MiB.
pub const MAX_RESPONSE_BYTES: usize = 16 << 20;
/// gRPC has only eight digits for a deadline.
const LONGEST_DEADLINE: Duration = Duration::from_secs(99_999_999);

/// Sends `message` through `send`. The server is told the deadline, and the call ends then even if the server ignores
/// it.
pub async fn call_within<Q, A, F>(
    timeout: Duration,
    message: Q,
    send: impl FnOnce(Request<Q>) -> F,
) -> Result<A, Status>
where
    F: Future<Output = Result<Response<A>, Status>>,
{
    let mut request = Request::new(message);
    request.set_timeout(timeout.min(LONGEST_DEADLINE));
    let started = Instant::now();
    // Boxed, because every pod's worker would otherwise reserve room for each kind of call.
    match Box::pin(tokio::time::timeout(timeout, send(request))).await {
        Ok(Ok(response)) => Ok(response.into_inner()),
        // The channel also watches the deadline, and reports its end as a cancellation.
        Ok(Err(status)) if started.elapsed() < timeout => Err(status),
        _ => Err(Status::deadline_exceeded(format!("no answer within {timeout:?}"))),
    }
}
