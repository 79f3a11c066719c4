//! Translates exec and attach from version 5 of the WebSocket protocol to SPDY, which every runtime speaks.
//!
//! A WebSocket message begins with the number of its channel. In SPDY, each channel is a stream.

use std::pin::pin;
use std::time::Duration;

use axum::BoxError;
use axum::extract::Request;
use axum::extract::ws::{Message, WebSocket};
use axum::response::Response;
use futures::{FutureExt, Sink, SinkExt, Stream, StreamExt, TryStreamExt};
use serde_json::json;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;

use super::spdy::Frame;
use super::websocket::{self, Handshake};
use super::{relay, spdy};
use crate::runtime::cri::AttachRequest;
use crate::server::error::HttpError;

const WEBSOCKET_PROTOCOL: &str = "v5.channel.k8s.io";
/// Version 5 only adds a signal that SPDY has by itself.
const SPDY_PROTOCOL: &str = "v4.channel.k8s.io";
const OPEN_TIMEOUT: Duration = Duration::from_secs(30);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);

const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
/// It carries the command's outcome, as a `Status`.
const ERROR: u8 = 3;
const RESIZE: u8 = 4;
/// The next byte names a channel on which the client will send no more.
const CLOSE: u8 = 255;

/// Serves an exec or attach request from the runtime's stream at `url`.
pub async fn serve(
    subresource: &str,
    url: &str,
    options: AttachRequest,
    request: Request,
) -> Result<Response, HttpError> {
    if !websocket::offers(&request, WEBSOCKET_PROTOCOL) {
        return relay::serve(url, request).await;
    }
    let handshake = Handshake::new(subresource, WEBSOCKET_PROTOCOL, request).await?;
    let runtime = spdy::connect(url, SPDY_PROTOCOL).await?;
    Ok(handshake.accept(|client| translate(client, runtime, options).boxed()))
}

/// A SPDY client numbers its streams with odd numbers, and has to open them in that order.
fn stream_id(channel: u8) -> u32 {
    2 * u32::from(channel) + 1
}

async fn translate(client: WebSocket, runtime: spdy::Connection, options: AttachRequest) -> Result<(), BoxError> {
    let (mut to_client, mut from_client) = client.split();
    let (from_runtime, mut to_runtime) = tokio::io::split(runtime);
    let mut frames = pin!(spdy::read_frames(from_runtime));
    timeout(OPEN_TIMEOUT, open_streams(&options, &mut frames, &mut to_runtime)).await??;

    // An empty message tells the client that the streams are open.
    let first_channel = match options {
        AttachRequest { stdout: true, .. } => STDOUT,
        AttachRequest { stderr: true, .. } => STDERR,
        _ => ERROR,
    };
    to_client.send(message(first_channel, &[])).await?;
    let mut input = pin!(forward_input(&options, &mut from_client, to_runtime));
    tokio::select! {
        outcome = &mut input => return outcome,
        outcome = forward_output(frames, &mut to_client) => outcome?,
    }
    // Closing with unread input would reset the connection, and the client could lose the end of the output.
    timeout(CLOSE_TIMEOUT, input).await?
}

async fn open_streams(
    options: &AttachRequest,
    mut frames: impl Stream<Item = std::io::Result<Frame>> + Unpin,
    mut runtime: impl AsyncWrite + Unpin,
) -> Result<(), BoxError> {
    let channels = [
        (STDIN, "stdin", options.stdin),
        (STDOUT, "stdout", options.stdout),
        (STDERR, "stderr", options.stderr),
        (ERROR, "error", true),
        (RESIZE, "resize", options.tty),
    ];
    let wanted = channels.into_iter().filter(|(_, _, is_wanted)| *is_wanted);
    let streams: Vec<_> = wanted.map(|(channel, stream_type, _)| (stream_id(channel), stream_type)).collect();
    runtime.write_all(&spdy::syn_streams(&streams)?).await?;
    let mut replies = 0;
    while replies < streams.len() {
        match frames.try_next().await? {
            Some(Frame::SynReply) => replies += 1,
            Some(Frame::RstStream) | None => return Err("the runtime refused a stream".into()),
            Some(_) => {}
        }
    }
    Ok(())
}

/// Returns when the client has gone.
async fn forward_input(
    options: &AttachRequest,
    mut client: impl Stream<Item = Result<Message, axum::Error>> + Unpin,
    mut runtime: impl AsyncWrite + Unpin,
) -> Result<(), BoxError> {
    let is_open = |channel| (channel == STDIN && options.stdin) || (channel == RESIZE && options.tty);
    while let Some(message) = client.try_next().await? {
        let frame = match &message {
            Message::Binary(bytes) => match bytes[..] {
                [CLOSE, channel] if is_open(channel) => spdy::end_of_stream(stream_id(channel)),
                [channel, ref data @ ..] if is_open(channel) => spdy::data(stream_id(channel), data),
                _ => continue,
            },
            // The runtime ends a stream that has been silent for long.
            Message::Ping(_) => spdy::ping(),
            _ => continue,
        };
        // A command may end without reading its input. Its output and its outcome still have to arrive.
        runtime.write_all(&frame).await.ok();
    }
    Ok(())
}

async fn forward_output(
    mut frames: impl Stream<Item = std::io::Result<Frame>> + Unpin,
    mut client: impl Sink<Message, Error = axum::Error> + Unpin,
) -> Result<(), BoxError> {
    let mut has_outcome = false;
    while let Some(Ok(frame)) = frames.next().await {
        if let Frame::Data { stream_id: id, bytes } = frame
            && let Some(channel) = [STDOUT, STDERR, ERROR].into_iter().find(|channel| stream_id(*channel) == id)
            && !bytes.is_empty()
        {
            has_outcome |= channel == ERROR;
            client.send(message(channel, &bytes)).await?;
        }
    }
    // A client takes a stream that just ends for a success.
    if !has_outcome {
        let failure = json!({"status": "Failure", "message": "the runtime closed the stream before the command ended"});
        client.send(message(ERROR, failure.to_string().as_bytes())).await?;
    }
    Ok(client.send(websocket::normal_close()).await?)
}

fn message(channel: u8, bytes: &[u8]) -> Message {
    Message::Binary([&[channel], bytes].concat().into())
}
