//! List, then watch, for ever: paged, resumed after breaks, and listed anew when history has run out.

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use http::{Response, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use tokio::time::{Instant, timeout_at};
use tracing::{info, warn};
use url::form_urlencoded::byte_serialize;

use super::api::decode;
use super::offline::{Journal, Lines};
use super::pacing::{BackOff, jittered};
use super::{Api, Error};
use crate::host::blocking;

const PAGE: usize = 500;
const WATCH_PERIOD: Duration = Duration::from_secs(300);

pub enum Change<T> {
    /// Everything that exists. What is not in it has been deleted.
    Listed(Vec<T>),
    Applied(T),
    Deleted(T),
}

pub struct Watch<T> {
    api: Api,
    query: String,
    version: Option<String>,
    stream: Option<Stream>,
    back_off: BackOff,
    must_wait: bool,
    lists_from_cache: bool,
    journal: Option<Arc<Journal>>,
    has_asked: bool,
    objects: PhantomData<fn() -> T>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Position {
    resource_version: String,
    r#continue: String,
}

impl<T: DeserializeOwned + Send + 'static> Watch<T> {
    pub fn new(api: Api, collection: &str, field_selector: &str) -> Self {
        let query = format!("{collection}?fieldSelector={}", escape(field_selector));
        Self {
            api,
            query,
            version: None,
            stream: None,
            back_off: BackOff::for_api(),
            must_wait: false,
            lists_from_cache: false,
            journal: None,
            has_asked: false,
            objects: PhantomData,
        }
    }

    pub fn with_labels(self, label_selector: &str) -> Self {
        Self { query: format!("{}&labelSelector={}", self.query, escape(label_selector)), ..self }
    }

    /// Takes the first list in one piece from the API server's cache, which is quicker but may lag a little.
    pub fn starting_from_cache(self) -> Self {
        Self { lists_from_cache: true, ..self }
    }

    /// Under `--offline-start`, each change is on disk before it is returned, and the first list may come from there.
    pub fn remembered(self) -> Self {
        Self { journal: self.api.cache.as_ref().map(|cache| cache.journal(&self.query)), ..self }
    }

    /// Whether the list that was just returned came from disk. The API server's own follows when it can.
    pub fn is_recalled(&self) -> bool {
        self.version.is_none()
    }

    /// The next change, however long the API server is away. An outage is logged once.
    pub async fn next(&mut self) -> Change<T> {
        let mut warned = false;
        loop {
            match self.try_next().await {
                Ok(change) => {
                    if warned {
                        info!(watch = self.query, "the watch works again");
                    }
                    return change;
                }
                Err(error) if !std::mem::replace(&mut warned, true) => {
                    warn!(watch = self.query, %error, "cannot watch")
                }
                Err(_) => {}
            }
        }
    }

    /// The next change, or what stands in its way. The call after an error backs off first.
    pub async fn try_next(&mut self) -> Result<Change<T>, Error> {
        loop {
            if std::mem::take(&mut self.must_wait) {
                self.back_off.wait().await;
            }
            match self.advance().await {
                Ok(Some(change)) => return Ok(change),
                Ok(None) => {}
                Err(error) => {
                    (self.stream, self.must_wait) = (None, true);
                    // After an etcd restore our version lies in the future, which is answered with a timeout.
                    let lost_place = [StatusCode::GONE, StatusCode::GATEWAY_TIMEOUT].iter().any(|code| error.is(*code));
                    if lost_place || matches!(error, Error::Malformed(_)) {
                        self.version = None;
                    }
                    if !error.is(StatusCode::GONE) {
                        return Err(error);
                    }
                }
            }
        }
    }

    async fn advance(&mut self) -> Result<Option<Change<T>>, Error> {
        #[derive(Deserialize)]
        struct Event<'a> {
            r#type: &'a str,
            object: &'a RawValue,
        }
        #[derive(Deserialize)]
        struct Versioned {
            metadata: Position,
        }

        let Some(version) = &self.version else { return Ok(Some(Change::Listed(self.list_or_recall().await?))) };
        let stream = match &mut self.stream {
            Some(stream) => stream,
            closed => closed.insert(Stream::open(&self.api, &self.query, version).await?),
        };
        let line = stream.next_line().await;
        let has_lasted = stream.opened.elapsed() > Duration::from_secs(1);
        if has_lasted {
            self.back_off.reset();
        }
        let Some(line) = line? else {
            (self.stream, self.must_wait) = (None, !has_lasted);
            self.version.take_if(|_| self.journal.as_ref().is_some_and(|journal| !journal.is_current()));
            return Ok(None);
        };
        let event: Event = decode(&line)?;
        let object = event.object.get().as_bytes();
        let change = match event.r#type {
            "ERROR" => return Err(Error::from_status(StatusCode::INTERNAL_SERVER_ERROR, object)),
            "ADDED" | "MODIFIED" => Some(Change::Applied(decode(object)?)),
            "DELETED" => Some(Change::Deleted(decode(object)?)),
            _ => None,
        };
        if let Some(journal) = self.journal.clone().filter(|_| change.is_some()) {
            let mut lines = Lines::default();
            lines.push(event.object, event.r#type != "DELETED");
            blocking(move || journal.append(&lines)).await;
        }
        self.version = Some(decode::<Versioned>(object)?.metadata.resource_version);
        Ok(change)
    }

    async fn list_or_recall(&mut self) -> Result<Vec<T>, Error> {
        let is_first = !std::mem::replace(&mut self.has_asked, true);
        if let Some(journal) = self.journal.clone().filter(|journal| is_first && journal.exists()) {
            if let Some(answer) = self.api.clone().unless_away(self.list()).await {
                return answer;
            }
            if let Some(all) = blocking(move || journal.read()).await {
                return Ok(all);
            }
        }
        self.list().await
    }

    /// A consistent read, unless the caller has waived that: a stale list would stop pods that should run.
    async fn list(&mut self) -> Result<Vec<T>, Error> {
        #[derive(Deserialize)]
        struct Page<T> {
            metadata: Position,
            items: Option<Vec<T>>,
        }

        let (mut all, mut lines, mut position) = (Vec::new(), Lines::default(), Position::default());
        loop {
            let path = match std::mem::take(&mut self.lists_from_cache) {
                true => format!("{}&resourceVersion=0", self.query),
                false => format!("{}&limit={PAGE}&continue={}", self.query, escape(&position.r#continue)),
            };
            let json = self.api.list(&path).await?;
            if self.journal.is_some() {
                decode::<Page<&RawValue>>(&json)?.items.iter().flatten().for_each(|object| lines.push(object, true));
            }
            let page: Page<T> = decode(&json)?;
            all.extend(page.items.into_iter().flatten());
            position = page.metadata;
            if position.r#continue.is_empty() {
                break;
            }
        }
        if let Some(journal) = self.journal.clone() {
            blocking(move || journal.replace(&lines)).await;
        }
        self.version = Some(position.resource_version);
        Ok(all)
    }
}

fn escape(text: &str) -> String {
    byte_serialize(text.as_bytes()).collect()
}

struct Stream {
    reply: Response<Incoming>,
    unread: BytesMut,
    opened: Instant,
    /// When the server should long have ended the watch.
    overdue: Instant,
}

impl Stream {
    async fn open(api: &Api, query: &str, version: &str) -> Result<Self, Error> {
        let period = jittered(WATCH_PERIOD, 1.0);
        let (version, seconds) = (escape(version), period.as_secs());
        let path =
            format!("{query}&watch=true&allowWatchBookmarks=true&resourceVersion={version}&timeoutSeconds={seconds}");
        let (reply, opened) = (api.stream(&path).await?, Instant::now());
        Ok(Self { reply, unread: BytesMut::new(), opened, overdue: opened + period + Duration::from_secs(30) })
    }

    async fn next_line(&mut self) -> Result<Option<BytesMut>, Error> {
        let mut searched = 0;
        loop {
            if let Some(offset) = self.unread[searched..].iter().position(|&byte| byte == b'\n') {
                let line = self.unread.split_to(searched + offset + 1);
                if self.unread.is_empty() {
                    // An idle watch holds no buffer.
                    self.unread = BytesMut::new();
                }
                return Ok(Some(line));
            }
            searched = self.unread.len();
            let Ok(Some(frame)) = timeout_at(self.overdue, self.reply.frame()).await else { return Ok(None) };
            self.unread
                .extend_from_slice(&frame.map_err(|error| Error::unreachable(&error))?.into_data().unwrap_or_default());
        }
    }
}
