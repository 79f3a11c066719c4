//! List, then watch, for ever: paged, resumed after breaks, and listed anew when history has run out.
//!
//! A resource version says nothing across a [restore](super::restores) of etcd. So a watch resumes as it is only if its
//! stream has ended on time. After an outage it lists again, and after a mere cut it first checks the revision.

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use http::{Response, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use keelet_host::blocking;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout_at};
use tracing::{info, warn};
use url::form_urlencoded::byte_serialize;

use super::api::decode;
use super::offline::{Journal, Lines};
use super::{ApiClient, Error, retry_after};
use crate::flow_control::{BackOff, jittered};

const PAGE: usize = 500;
const WATCH_PERIOD: Duration = Duration::from_secs(300);
/// Lists are costly, and all nodes lose their place at once, so repeated ones come ever more slowly.
const LIST_BACK_OFF: BackOff = BackOff::new(Duration::from_millis(800), Duration::from_secs(30));
/// A stream that has lasted this long shows that the list before it was of use.
const STEADY: Duration = Duration::from_secs(30);

pub enum Change<T> {
    /// Everything that exists. What is not in it has been deleted.
    Listed(Vec<T>),
    Applied(T),
    Deleted(T),
}

pub struct Watch<T> {
    api: ApiClient,
    query: String,
    version: Option<String>,
    stream: Option<Stream>,
    back_off: BackOff,
    list_back_off: BackOff,
    not_before: Option<Instant>,
    restores: watch::Receiver<()>,
    /// Watches of one object are many, so they leave it to those of collections to check the revision.
    is_of_collection: bool,
    /// Whether the last stream ended early, and the revision has not been checked since.
    was_cut: bool,
    next_list: List,
    journal: Option<Arc<Journal>>,
    has_asked: bool,
    objects: PhantomData<fn() -> T>,
}

#[derive(Clone, Copy, Default)]
enum List {
    #[default]
    Paged,
    /// For a collection whose pages expire before the last one is read.
    Whole,
    FromCache,
}

#[derive(Deserialize)]
struct Versioned {
    metadata: Position,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Position {
    resource_version: String,
    r#continue: String,
}

impl<T: DeserializeOwned + Send + 'static> Watch<T> {
    pub fn new(api: ApiClient, collection: &str, field_selector: &str) -> Self {
        let query = format!("{collection}?fieldSelector={}", escape(field_selector));
        Self {
            restores: api.restores.subscribe(),
            api,
            query,
            version: None,
            stream: None,
            back_off: BackOff::for_api(),
            list_back_off: LIST_BACK_OFF,
            not_before: None,
            is_of_collection: !field_selector.starts_with("metadata.name="),
            was_cut: false,
            next_list: List::Paged,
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
        Self { next_list: List::FromCache, ..self }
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
            if let Some(time) = self.not_before {
                sleep_until(time).await;
                self.not_before = None;
            }
            match self.advance().await {
                Ok(Some(change)) => return Ok(change),
                Ok(None) => {}
                Err(error) => {
                    self.recover_from(&error);
                    if !error.is(StatusCode::GONE) {
                        return Err(error);
                    }
                }
            }
        }
    }

    fn recover_from(&mut self, error: &Error) {
        let was_open = self.stream.is_some();
        let was_listing = self.version.is_none();
        if was_open {
            self.close();
        } else {
            let delay = self.back_off.jittered_step();
            self.pause(delay);
        }
        // A version that lies in the future is answered with a timeout.
        let has_lost_place = error.is(StatusCode::GATEWAY_TIMEOUT) || matches!(error, Error::Malformed(_));
        // A server that has restarted would answer most resumptions with 410, so this adds few lists.
        let is_outage = !was_open && error.is_transient() && !error.is(StatusCode::TOO_MANY_REQUESTS);
        if error.is(StatusCode::GONE) {
            self.next_list = if was_listing { List::Whole } else { List::Paged };
            self.list_again();
        } else if !was_listing && (has_lost_place || is_outage) {
            self.list_again();
        }
    }

    fn pause(&mut self, delay: Duration) {
        self.not_before = self.not_before.max(Some(Instant::now() + delay));
    }

    fn list_again(&mut self) {
        self.close();
        self.version = None;
        let delay = self.list_back_off.jittered_step();
        self.pause(delay);
    }

    fn close(&mut self) {
        let Some(stream) = self.stream.take() else { return };
        self.was_cut = !stream.is_ending_on_time();
        let age = stream.opened.elapsed();
        if age > STEADY {
            self.list_back_off.reset();
        }
        if age > Duration::from_secs(1) {
            self.back_off.reset();
        } else {
            let delay = self.back_off.jittered_step();
            self.pause(delay);
        }
    }

    /// By a consistent read, which no lagging API server can make seem older. It is of the same collection, because
    /// others may be in another etcd, with revisions of its own.
    async fn has_revision_gone_back(api: &ApiClient, query: &str, version: &str) -> Result<bool, Error> {
        let current: Versioned = api.get(&format!("{query}&limit=1")).await?;
        Ok(current.metadata.resource_version.parse::<u64>().ok() < version.parse().ok())
    }

    async fn advance(&mut self) -> Result<Option<Change<T>>, Error> {
        #[derive(Deserialize)]
        struct Event<'a> {
            r#type: &'a str,
            object: &'a RawValue,
        }

        let Some(version) = &self.version else { return Ok(Some(Change::Listed(self.list_or_recall().await?))) };
        if self.was_cut
            && self.is_of_collection
            && Self::has_revision_gone_back(&self.api, &self.query, version).await?
        {
            self.api.restores.announce("the cluster's revision has gone back");
        }
        self.was_cut = false;
        if self.restores.has_changed().unwrap_or_default() {
            self.list_again();
            return Ok(None);
        }
        let stream = match &mut self.stream {
            Some(stream) => stream,
            closed => closed.insert(Stream::open(&self.api, &self.query, version).await?),
        };
        let line = tokio::select! {
            line = stream.next_line() => line?,
            Ok(()) = self.restores.changed() => {
                self.list_again();
                return Ok(None);
            }
        };
        let Some(line) = line else {
            self.close();
            self.version.take_if(|_| self.journal.as_ref().is_some_and(|journal| !journal.is_current()));
            return Ok(None);
        };
        let event: Event = decode(&line)?;
        let object = event.object.get().as_bytes();
        let change = match event.r#type {
            "ERROR" => {
                self.pause(retry_after::of_status(object).unwrap_or_default());
                return Err(Error::from_status(StatusCode::INTERNAL_SERVER_ERROR, object));
            }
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

        self.restores.mark_unchanged();
        self.was_cut = false;
        let mut all = Vec::new();
        let mut lines = Lines::default();
        let mut position = Position::default();
        loop {
            let path = match std::mem::take(&mut self.next_list) {
                List::Paged => format!("{}&limit={PAGE}&continue={}", self.query, escape(&position.r#continue)),
                List::Whole => self.query.clone(),
                List::FromCache => format!("{}&resourceVersion=0", self.query),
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
    /// The earliest time at which the server ends the watch by itself.
    due: Instant,
    /// When it should long have done so.
    overdue: Instant,
}

impl Stream {
    async fn open(api: &ApiClient, query: &str, version: &str) -> Result<Self, Error> {
        let period = jittered(WATCH_PERIOD, 1.0);
        let version = escape(version);
        let seconds = period.as_secs();
        let path =
            format!("{query}&watch=true&allowWatchBookmarks=true&resourceVersion={version}&timeoutSeconds={seconds}");
        let due = Instant::now() + period - Duration::from_secs(5);
        let reply = api.stream(&path).await?;
        let opened = Instant::now();
        Ok(Self { reply, unread: BytesMut::new(), opened, due, overdue: opened + period + Duration::from_secs(30) })
    }

    fn is_ending_on_time(&self) -> bool {
        (self.due..self.overdue).contains(&Instant::now())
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

#[cfg(test)]
mod tests;
