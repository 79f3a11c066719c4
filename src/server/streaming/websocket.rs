//! Accepts a WebSocket that keelet translates itself.

use axum::extract::ws::{CloseFrame, Message, Utf8Bytes, WebSocket, WebSocketUpgrade, close_code};
use axum::extract::{FromRequestParts, Request};
use axum::response::Response;
use futures::future::BoxFuture;
use http::header::SEC_WEBSOCKET_PROTOCOL;
use tracing::debug;

use crate::metrics::Counter;
use crate::server::error::HttpError;
use crate::supervisor;

/// Clients send 32 KiB at a time. A larger message than this ends the stream.
const MAX_MESSAGE_BYTES: usize = 8 << 20;
pub const BUFFER_BYTES: usize = 32 << 10;

static REQUESTS: Counter =
    Counter::new("kubelet_websocket_streaming_requests_total", "WebSockets that were translated", &["subresource"]);

/// A valid request for a WebSocket, which has not been answered yet.
pub struct Handshake(WebSocketUpgrade);

/// Whether the client offers this subprotocol.
pub fn offers(request: &Request, protocol: &str) -> bool {
    let lists = request.headers().get_all(SEC_WEBSOCKET_PROTOCOL).iter().filter_map(|list| list.to_str().ok());
    lists.flat_map(|list| list.split(',')).any(|offered| offered.trim() == protocol)
}

/// Kubernetes' clients take a close without this code for an error.
pub fn normal_close() -> Message {
    Message::Close(Some(CloseFrame { code: close_code::NORMAL, reason: Utf8Bytes::default() }))
}

impl Handshake {
    pub async fn new(subresource: &str, protocol: &'static str, request: Request) -> Result<Self, HttpError> {
        REQUESTS.with(&[subresource]).inc();
        let upgrade = WebSocketUpgrade::from_request_parts(&mut request.into_parts().0, &()).await;
        let upgrade = upgrade.map_err(|rejection| HttpError::new(rejection.status(), rejection.body_text()))?;
        let limited = upgrade.max_message_size(MAX_MESSAGE_BYTES).max_frame_size(MAX_MESSAGE_BYTES);
        Ok(Self(limited.read_buffer_size(BUFFER_BYTES).protocols([protocol])))
    }

    /// Returns the response that opens the WebSocket, which `translate` then gets.
    pub fn accept(
        self,
        translate: impl FnOnce(WebSocket) -> BoxFuture<'static, Result<(), axum::BoxError>> + Send + 'static,
    ) -> Response {
        self.0.on_upgrade(async |socket| {
            let outcome = supervisor::spawn_isolated("stream", translate(socket)).await;
            debug!(?outcome, "a stream ended");
        })
    }
}
