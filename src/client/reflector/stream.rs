//! One watch request, whose response is a stream of JSON lines or of protobuf frames.

use std::time::Duration;

use bytes::BytesMut;
use http::Response;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::time::{Instant, timeout_at};
use url::form_urlencoded::byte_serialize;

use crate::client::{ApiClient, Error, protobuf};
use crate::flow_control::jittered;

/// Each watch asks the server to end it after a random time between this and twice this.
pub const MIN_WATCH_TIMEOUT: Duration = Duration::from_secs(300);

/// Escapes a value for a URL's query.
pub fn escape(text: &str) -> String {
    byte_serialize(text.as_bytes()).collect()
}

/// An open watch, with the times between which the server should end it.
pub struct WatchStream {
    reply: Response<Incoming>,
    is_protobuf: bool,
    unread: BytesMut,
    pub opened: Instant,
    /// The earliest time at which the server ends the watch by itself.
    due: Instant,
    /// The time at which the client gives up on a server that has not ended the watch.
    overdue: Instant,
}

impl WatchStream {
    pub async fn open(api: &ApiClient, query: &str, resource_version: &str, media_type: &str) -> Result<Self, Error> {
        let period = jittered(MIN_WATCH_TIMEOUT, 1.0);
        let resource_version = escape(resource_version);
        let seconds = period.as_secs();
        let path = format!(
            "{query}&watch=true&allowWatchBookmarks=true&resourceVersion={resource_version}&timeoutSeconds={seconds}"
        );
        let due = Instant::now() + period - Duration::from_secs(5);
        let reply = api.open_watch(&path, media_type).await?;
        let opened = Instant::now();
        Ok(Self {
            reply,
            is_protobuf: media_type == protobuf::MEDIA_TYPE,
            unread: BytesMut::new(),
            opened,
            due,
            overdue: opened + period + Duration::from_secs(30),
        })
    }

    pub fn is_ending_on_time(&self) -> bool {
        (self.due..self.overdue).contains(&Instant::now())
    }

    /// Returns `None` once the watch has ended or is overdue.
    pub async fn next_event(&mut self) -> Result<Option<BytesMut>, Error> {
        let mut searched = 0;
        loop {
            let event = if self.is_protobuf {
                protobuf::next_frame(&mut self.unread)?
            } else {
                let offset = self.unread[searched..].iter().position(|&byte| byte == b'\n');
                offset.map(|offset| self.unread.split_to(searched + offset + 1))
            };
            if event.is_some() {
                if self.unread.is_empty() {
                    // An idle watch holds no buffer.
                    self.unread = BytesMut::new();
                }
                return Ok(event);
            }
            searched = self.unread.len();
            let Ok(Some(frame)) = timeout_at(self.overdue, self.reply.frame()).await else { return Ok(None) };
            self.unread
                .extend_from_slice(&frame.map_err(|error| Error::unreachable(&error))?.into_data().unwrap_or_default());
        }
    }
}
