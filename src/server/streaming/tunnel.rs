//! Port forwarding with SPDY inside a WebSocket. keelet takes the bytes out of the messages, and needs not read them.

use axum::BoxError;
use axum::extract::Request;
use axum::extract::ws::{Message, WebSocket};
use axum::response::Response;
use futures::{FutureExt, SinkExt, StreamExt};
use tokio::io::AsyncWriteExt;
use tokio_util::io::ReaderStream;

use super::websocket::{self, Handshake};
use super::{relay, spdy};
use crate::server::error::HttpError;

const SPDY_PROTOCOL: &str = "portforward.k8s.io";
const TUNNEL_PROTOCOL: &str = "SPDY/3.1+portforward.k8s.io";

/// Serves a port-forward request from the runtime's stream at `url`.
pub async fn serve(url: &str, request: Request) -> Result<Response, HttpError> {
    if !websocket::offers(&request, TUNNEL_PROTOCOL) {
        return relay::serve(url, request).await;
    }
    let handshake = Handshake::new("portforward", TUNNEL_PROTOCOL, request).await?;
    let runtime = spdy::connect(url, SPDY_PROTOCOL).await?;
    Ok(handshake.accept(|client| copy(client, runtime).boxed()))
}

async fn copy(client: WebSocket, runtime: spdy::Connection) -> Result<(), BoxError> {
    let (mut to_client, mut from_client) = client.split();
    let (from_runtime, mut to_runtime) = tokio::io::split(runtime);
    let inbound = async {
        while let Some(message) = from_client.next().await {
            if let Message::Binary(bytes) = message? {
                to_runtime.write_all(&bytes).await?;
            }
        }
        Ok(())
    };
    let outbound = async {
        let mut chunks = ReaderStream::with_capacity(from_runtime, websocket::BUFFER_BYTES);
        while let Some(chunk) = chunks.next().await {
            to_client.send(Message::Binary(chunk?)).await?;
        }
        Ok(to_client.send(websocket::normal_close()).await?)
    };
    tokio::select! {
        outcome = inbound => outcome,
        outcome = outbound => outcome,
    }
}
