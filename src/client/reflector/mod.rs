//! The reflector: lists a collection in pages, watches it, resumes the watch when it breaks, and relists when its
//! resource version has expired.
//!
//! A resource version means nothing across a [restore](super::etcd_restore) of etcd. So a watch resumes unchecked only
//! if its stream has ended on time. After an outage the reflector relists, and after a stream that merely ended early
//! it first checks that etcd's revision has not gone back.

mod change;
mod decoding;
mod stream;

use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use keelet_host::blocking;
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};
use tracing::{info, warn};

pub use self::change::{Change, Page};
use self::decoding::{Encoding, Event, Versioned};
use self::stream::{WatchStream, escape};
use super::offline::{Journal, Lines};
use super::protobuf::FromProtobuf;
use super::{ApiClient, Error, retry_after};
use crate::flow_control::BackOff;
use crate::problems::Problem;

const PAGE_SIZE: usize = 500;
/// Lists are costly, and the resource versions of all nodes expire at once, so repeated lists back off.
const LIST_BACK_OFF: BackOff = BackOff::new(Duration::from_millis(800), Duration::from_secs(30));
/// A watch that has lasted this long shows that the list before it was of use, and resets the lists' back-off.
const STABLE_WATCH_AGE: Duration = Duration::from_secs(30);

/// What a list keeps between two of its pages.
#[derive(Default)]
struct UnfinishedList {
    continue_token: String,
    lines: Lines,
}

/// Lists and watches one collection. It keeps no objects, and makes requests only while its caller waits for a change.
pub struct Reflector<T> {
    api: ApiClient,
    query: String,
    /// Where the watch resumes. `None` means that a list comes next.
    resource_version: Option<String>,
    stream: Option<WatchStream>,
    back_off: BackOff,
    list_back_off: BackOff,
    /// The end of the current back-off.
    not_before: Option<Instant>,
    restores: watch::Receiver<()>,
    /// Reflectors of a single object are many, so they leave checking the revision to those of collections.
    watches_collection: bool,
    /// Whether the last stream ended early, and the revision has not been checked since.
    ended_early: bool,
    next_list: ListMode,
    unfinished_list: Option<Box<UnfinishedList>>,
    journal: Option<Arc<Journal>>,
    has_tried_list: bool,
    encoding: Encoding<T>,
}

/// How the next list is requested.
#[derive(Clone, Copy, Default)]
enum ListMode {
    #[default]
    Paged,
    /// One request, for a collection whose continue tokens expire before the last page is read.
    Unpaged,
    /// One request with `resourceVersion=0`, whose result may be stale.
    FromWatchCache,
}

impl<T: DeserializeOwned + Send + 'static> Reflector<T> {
    pub fn new(api: ApiClient, collection: &str, field_selector: &str) -> Self {
        let query = format!("{collection}?fieldSelector={}", escape(field_selector));
        Self {
            restores: api.restores.subscribe(),
            api,
            query,
            resource_version: None,
            stream: None,
            back_off: BackOff::for_api(),
            list_back_off: LIST_BACK_OFF,
            not_before: None,
            watches_collection: !field_selector.starts_with("metadata.name="),
            ended_early: false,
            next_list: ListMode::Paged,
            unfinished_list: None,
            journal: None,
            has_tried_list: false,
            encoding: Encoding::Json,
        }
    }

    pub fn with_labels(self, label_selector: &str) -> Self {
        Self { query: format!("{}&labelSelector={}", self.query, escape(label_selector)), ..self }
    }

    /// Takes the first list in one piece from the API server's cache, which is quicker but may lag a little.
    pub fn starting_from_watch_cache(self) -> Self {
        Self { next_list: ListMode::FromWatchCache, ..self }
    }

    /// Under `--offline-start`, each change is on disk before it is returned, and the first list may come from there.
    pub fn with_offline_cache(self) -> Self {
        Self { journal: self.api.cache.as_ref().map(|cache| cache.journal(&self.query)), ..self }
    }

    /// Asks for protobuf, which costs the API server less.
    pub fn in_protobuf(self) -> Self
    where
        T: FromProtobuf,
    {
        Self { encoding: Encoding::Protobuf { kind: T::KIND, read: T::from_protobuf }, ..self }
    }

    /// Whether the list that was just returned came from disk. The API server's own follows when it can.
    pub fn is_from_offline_cache(&self) -> bool {
        self.resource_version.is_none()
    }

    /// Waits for the next change, however long the API server is unreachable. An outage is logged once.
    pub async fn next(&mut self) -> Change<T> {
        self.next_noting_errors(|| {}).await
    }

    /// Like [`Self::next`], for a caller that has to know when what it holds may be out of date.
    pub async fn next_noting_errors(&mut self, on_error: impl Fn() + Send + Sync) -> Change<T> {
        let mut warned = false;
        let mut refusal = None;
        loop {
            match self.try_next().await.inspect_err(|_| on_error()) {
                Ok(change) => {
                    if warned {
                        info!(watch = self.query, "the watch works again");
                    }
                    return change;
                }
                Err(error @ Error::Refused { .. }) if self.watches_collection && !error.is_transient() => {
                    refusal.get_or_insert_with(|| Problem::WatchRefused.about(&self.query)).report(error);
                }
                Err(error) if !warned => {
                    warned = true;
                    warn!(watch = self.query, %error, "cannot watch");
                }
                Err(_) => {}
            }
        }
    }

    /// Waits for the next change or error. The call after an error backs off first.
    pub async fn try_next(&mut self) -> Result<Change<T>, Error> {
        // The earlier pages went with the call that was dropped.
        self.unfinished_list = None;
        let mut earlier = Vec::new();
        loop {
            match self.try_next_in_pages().await? {
                Change::Listed(page) => {
                    if let Some(all) = page.add_to(&mut earlier) {
                        return Ok(Change::Listed(all));
                    }
                }
                Change::Applied(object) => return Ok(Change::Applied(object)),
                Change::Deleted(object) => return Ok(Change::Deleted(object)),
            }
        }
    }

    /// Like [`Self::try_next`], for a caller that has no room for a second copy of its collection.
    pub async fn try_next_in_pages(&mut self) -> Result<Change<T, Page<T>>, Error> {
        loop {
            if let Some(time) = self.not_before {
                sleep_until(time).await;
                self.not_before = None;
            }
            match self.advance().await {
                Ok(Some(change)) => return Ok(change),
                Ok(None) => {}
                // The watch resumes at the last object that was read.
                Err(Error::NeedsJson(cause)) => {
                    info!(watch = self.query, cause, "the API server is newer than keelet; going on in JSON");
                    self.encoding = Encoding::Json;
                    self.stream = None;
                }
                Err(error) => {
                    self.recover_from(&error);
                    if !error.is(StatusCode::GONE) {
                        return Err(error);
                    }
                }
            }
        }
    }

    /// Schedules the back-off after an error, and decides between resuming and relisting.
    fn recover_from(&mut self, error: &Error) {
        let was_open = self.stream.is_some();
        let was_listing = self.resource_version.is_none();
        if was_open {
            self.close();
        } else {
            let delay = self.back_off.jittered_step();
            self.pause(delay);
        }
        // The API server answers a resource version from the future with a timeout.
        let is_version_unusable = error.is(StatusCode::GATEWAY_TIMEOUT) || matches!(error, Error::Malformed(_));
        // A server that has restarted would answer most resumptions with 410, so relisting after an outage adds few
        // lists.
        let is_outage = !was_open && error.is_transient() && !error.is(StatusCode::TOO_MANY_REQUESTS);
        if error.is(StatusCode::GONE) {
            self.next_list = if was_listing { ListMode::Unpaged } else { ListMode::Paged };
            self.relist();
        } else if !was_listing && (is_version_unusable || is_outage) {
            self.relist();
        }
    }

    fn pause(&mut self, delay: Duration) {
        self.not_before = self.not_before.max(Some(Instant::now() + delay));
    }

    fn relist(&mut self) {
        self.close();
        self.resource_version = None;
        let delay = self.list_back_off.jittered_step();
        self.pause(delay);
    }

    /// Ends the current watch, if any. One that ended within a second counts as a failure, to prevent a tight loop.
    fn close(&mut self) {
        let Some(stream) = self.stream.take() else { return };
        self.ended_early = !stream.is_ending_on_time();
        let age = stream.opened.elapsed();
        if age > STABLE_WATCH_AGE {
            self.list_back_off.reset();
        }
        if age > Duration::from_secs(1) {
            self.back_off.reset();
        } else {
            let delay = self.back_off.jittered_step();
            self.pause(delay);
        }
    }

    /// Uses a consistent read, so that a lagging API server cannot cause a false alarm. It reads the same collection,
    /// because others may be in another etcd, with revisions of its own.
    async fn has_revision_gone_back(api: &ApiClient, query: &str, resource_version: &str) -> Result<bool, Error> {
        let current: Versioned = api.get(&format!("{query}&limit=1")).await?;
        Ok(current.metadata.resource_version.parse::<u64>().ok() < resource_version.parse().ok())
    }

    /// Takes one step: a page of a list, or one event of the watch. Returns `None` if that step gave no change.
    async fn advance(&mut self) -> Result<Option<Change<T, Page<T>>>, Error> {
        let Some(resource_version) = &self.resource_version else {
            return Ok(Some(Change::Listed(self.list_or_read_journal().await?)));
        };
        if self.ended_early
            && self.watches_collection
            && Self::has_revision_gone_back(&self.api, &self.query, resource_version).await?
        {
            self.api.restores.announce("the cluster's revision has gone back");
        }
        self.ended_early = false;
        if self.restores.has_changed().unwrap_or_default() {
            self.relist();
            return Ok(None);
        }
        let stream = match &mut self.stream {
            Some(stream) => stream,
            closed => closed
                .insert(WatchStream::open(&self.api, &self.query, resource_version, self.encoding.media_type()).await?),
        };
        let frame = tokio::select! {
            frame = stream.next_event() => frame?,
            Ok(()) = self.restores.changed() => {
                self.relist();
                return Ok(None);
            }
        };
        let Some(frame) = frame else {
            self.close();
            // A journal that has missed a write needs a new list.
            if self.journal.as_ref().is_some_and(|journal| !journal.is_current()) {
                self.resource_version = None;
            }
            return Ok(None);
        };
        let mut lines = Lines::default();
        match self.encoding.read_event(&frame, self.journal.is_some().then_some(&mut lines))? {
            Event::Failed(status) => {
                self.pause(retry_after::from_status(&status).unwrap_or_default());
                Err(status.into_error(StatusCode::INTERNAL_SERVER_ERROR))
            }
            Event::Bookmark { resource_version } => {
                self.resource_version = Some(resource_version);
                Ok(None)
            }
            Event::Changed { object, exists, resource_version } => {
                if let Some(journal) = self.journal.clone() {
                    blocking(move || journal.append(&lines)).await;
                }
                self.resource_version = Some(resource_version);
                Ok(Some(if exists { Change::Applied(object) } else { Change::Deleted(object) }))
            }
        }
    }

    /// Only the first list may come from the journal, and only if the API server is unreachable.
    async fn list_or_read_journal(&mut self) -> Result<Page<T>, Error> {
        let is_first = !self.has_tried_list;
        self.has_tried_list = true;
        if let Some(journal) = self.journal.clone().filter(|journal| is_first && journal.exists()) {
            if let Some(answer) = self.api.clone().unless_unreachable(self.list_all()).await {
                return answer.map(Page::whole);
            }
            if let Some(all) = blocking(move || journal.read()).await {
                return Ok(Page::whole(all));
            }
        }
        self.list_page().await
    }

    async fn list_all(&mut self) -> Result<Vec<T>, Error> {
        let mut earlier = Vec::new();
        loop {
            if let Some(all) = self.list_page().await?.add_to(&mut earlier) {
                return Ok(all);
            }
        }
    }

    /// Lists with a consistent read, unless the caller has waived that, because a stale list would stop pods that
    /// should run. If the call fails or is dropped, the next one begins another list.
    async fn list_page(&mut self) -> Result<Page<T>, Error> {
        let is_first = self.unfinished_list.is_none();
        let UnfinishedList { continue_token, mut lines } = *self.unfinished_list.take().unwrap_or_default();
        if is_first {
            self.restores.mark_unchanged();
            self.ended_early = false;
        }
        let path = match std::mem::take(&mut self.next_list) {
            ListMode::Paged => format!("{}&limit={PAGE_SIZE}&continue={}", self.query, escape(&continue_token)),
            ListMode::Unpaged => self.query.clone(),
            ListMode::FromWatchCache => format!("{}&resourceVersion=0", self.query),
        };
        let for_journal = self.journal.is_some().then_some(&mut lines);
        let (objects, list_meta) = self.encoding.read_page(&self.api, &path, for_journal).await?;
        let is_last = list_meta.r#continue.is_empty();
        if is_last {
            if let Some(journal) = self.journal.clone() {
                blocking(move || journal.replace(&lines)).await;
            }
            self.resource_version = Some(list_meta.resource_version);
        } else {
            self.unfinished_list = Some(Box::new(UnfinishedList { continue_token: list_meta.r#continue, lines }));
        }
        Ok(Page { objects, is_first, is_last })
    }
}

#[cfg(test)]
mod tests;
