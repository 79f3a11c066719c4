//! The ConfigMaps and Secrets that pods refer to. Each has one watch, which its readers share and the last one ends.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::{Arc, Mutex, Weak};

use base64::prelude::{BASE64_STANDARD, Engine};
use futures::future::select_all;
use http::StatusCode;
use keelet_host::lock;
use serde::Deserialize;
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::watch::{Change, Watch};
use super::{ApiClient, lag};
use crate::supervisor;

/// Shorter values, such as `true` or a port, would turn up in any message.
const SHORTEST_CONCEALED: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    ConfigMap,
    Secret,
}

impl fmt::Display for Kind {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::ConfigMap => "configmap",
            Self::Secret => "secret",
        })
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0} {1:?} not found")]
    NotFound(Kind, String),
    #[error("cannot read {0} {1:?}: {2}")]
    Unreadable(Kind, String, super::Error),
}

/// Has no `Debug`, so that it cannot reach a log.
#[derive(Default, PartialEq)]
pub struct Content {
    pub uid: String,
    pub data: BTreeMap<String, Vec<u8>>,
    /// A ConfigMap's `binaryData`, which reaches files but not the environment.
    pub binary_data: BTreeMap<String, Vec<u8>>,
    pub secret_type: String,
    pub is_immutable: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Wire {
    metadata: keelet_model::Uid,
    data: BTreeMap<String, Option<String>>,
    binary_data: BTreeMap<String, Option<String>>,
    r#type: String,
    immutable: Option<bool>,
}

impl Wire {
    fn into_content(self, kind: Kind) -> Content {
        let bytes = |map: BTreeMap<String, Option<String>>, encoded: bool| {
            let decode =
                |text: String| if encoded { BASE64_STANDARD.decode(text).unwrap_or_default() } else { text.into() };
            map.into_iter().map(|(key, text)| (key, decode(text.unwrap_or_default()))).collect()
        };
        Content {
            uid: self.metadata.uid,
            data: bytes(self.data, kind == Kind::Secret),
            binary_data: bytes(self.binary_data, true),
            secret_type: self.r#type,
            is_immutable: self.immutable == Some(true),
        }
    }
}

#[derive(Clone, PartialEq)]
enum State {
    Loading,
    Unreadable(super::Error),
    /// Stays as it is while the API server is away.
    Known(Option<Arc<Content>>),
}

struct Shared {
    state: watch::Receiver<State>,
    _watch: AbortOnDropHandle<()>,
}

/// An object's kind, namespace and name.
type Key = (Kind, String, String);

#[derive(Clone)]
pub struct ObjectCache {
    api: ApiClient,
    watched: Arc<Mutex<HashMap<Key, Weak<Shared>>>>,
}

impl ObjectCache {
    pub fn new(api: ApiClient) -> Self {
        Self { api, watched: Arc::default() }
    }

    pub fn reader(&self, namespace: &str) -> Reader {
        Reader { objects: self.clone(), namespace: namespace.into(), followed: Mutex::default() }
    }

    fn share(&self, kind: Kind, namespace: &str, name: &str) -> Arc<Shared> {
        let mut watched = lock(&self.watched);
        let key = (kind, namespace.to_owned(), name.to_owned());
        if let Some(shared) = watched.get(&key).and_then(Weak::upgrade) {
            return shared;
        }
        let collection = format!("/api/v1/namespaces/{namespace}/{kind}s");
        let (sender, state) = watch::channel(State::Loading);
        let watch = Watch::new(self.api.clone(), &collection, &format!("metadata.name={name}")).remembered();
        let task = supervisor::spawn("object watch", follow(watch, kind, sender));
        let shared = Arc::new(Shared { state, _watch: AbortOnDropHandle::new(task) });
        watched.retain(|_, other| other.strong_count() > 0);
        watched.insert(key, Arc::downgrade(&shared));
        shared
    }
}

async fn follow(mut watch: Watch<Wire>, kind: Kind, state: watch::Sender<State>) {
    let started = Instant::now();
    loop {
        let known = |wire: Option<Wire>| State::Known(wire.map(|wire| Arc::new(wire.into_content(kind))));
        let next = match watch.try_next().await {
            Ok(Change::Listed(mut all)) => known(all.pop()),
            Ok(Change::Applied(wire)) => known(Some(wire)),
            Ok(Change::Deleted(_)) => known(None),
            Err(_) if matches!(*state.borrow(), State::Known(_)) => continue,
            Err(error) if error.is(StatusCode::FORBIDDEN) && started.elapsed() < lag::LONGEST => continue,
            Err(error) => State::Unreadable(error),
        };
        if *state.borrow() != next {
            state.send_replace(next);
        }
    }
}

/// Reads objects of one namespace, and keeps watching each that it has read.
pub struct Reader {
    objects: ObjectCache,
    namespace: String,
    followed: Mutex<HashMap<(Kind, String), Followed>>,
}

struct Followed {
    seen: watch::Receiver<State>,
    _shared: Arc<Shared>,
}

impl Reader {
    /// `None` if the object is missing and `optional`.
    pub async fn get(&self, kind: Kind, name: &str, optional: bool) -> Result<Option<Arc<Content>>, Error> {
        loop {
            let (state, mut seen) = self.look(kind, name);
            match state {
                State::Loading => drop(seen.changed().await),
                State::Unreadable(cause) => return Err(Error::Unreadable(kind, name.into(), cause)),
                State::Known(None) if !optional => return Err(Error::NotFound(kind, name.into())),
                State::Known(content) => return Ok(content),
            }
        }
    }

    /// Starts watching an object that will be needed.
    pub fn follow(&self, kind: Kind, name: &str) {
        self.look(kind, name);
    }

    /// Takes the values of the namespace's watched Secrets out of text that a container or the runtime has made.
    pub fn conceal(&self, mut text: String) -> String {
        let watched = lock(&self.objects.watched);
        let own =
            watched.iter().filter(|((kind, namespace, _), _)| *kind == Kind::Secret && *namespace == self.namespace);
        let states: Vec<_> = own.filter_map(|(_, shared)| Some(shared.upgrade()?.state.borrow().clone())).collect();
        let secrets = states.iter().filter_map(|state| if let State::Known(it) = state { it.as_ref() } else { None });
        let values = secrets.flat_map(|secret| secret.data.values()).filter_map(|value| str::from_utf8(value).ok());
        let mut values: Vec<&str> = values.map(str::trim).filter(|value| value.len() >= SHORTEST_CONCEALED).collect();
        // One value may hold another.
        values.sort_by_key(|value| std::cmp::Reverse(value.len()));
        for value in values {
            text = text.replace(value, "[secret]");
        }
        text
    }

    fn look(&self, kind: Kind, name: &str) -> (State, watch::Receiver<State>) {
        let mut followed = lock(&self.followed);
        let Followed { seen, .. } = followed.entry((kind, name.to_owned())).or_insert_with(|| {
            let shared = self.objects.share(kind, &self.namespace, name);
            Followed { seen: shared.state.clone(), _shared: shared }
        });
        let state = seen.borrow_and_update().clone();
        (state, seen.clone())
    }

    /// Returns when an object differs from what was last read of it.
    pub async fn changed(&self) {
        let receivers: Vec<_> = lock(&self.followed).values().map(|followed| followed.seen.clone()).collect();
        if receivers.is_empty() {
            return std::future::pending().await;
        }
        drop(select_all(receivers.into_iter().map(|mut seen| Box::pin(async move { seen.changed().await }))).await);
        lock(&self.followed).values_mut().for_each(|followed| followed.seen.mark_unchanged());
    }
}
