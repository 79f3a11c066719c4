//! A cache of the ConfigMaps and Secrets that pods refer to.
//!
//! Each object has one watch, which its readers share. The watch ends when its last reader is dropped.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::{Arc, Mutex, Weak};

use base64::prelude::{BASE64_STANDARD, Engine};
use futures::future::select_all;
use http::StatusCode;
use k8s_openapi::api::core::v1;
use keelet_host::lock;
use serde::Deserialize;
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::reflector::Reflector;
use super::{ApiClient, authorizer_lag, resource_path};
use crate::supervisor;

/// Shorter values, such as `true` or a port, are not redacted, because they would match in any message.
const MIN_REDACTED_LENGTH: usize = 6;

/// The kinds of object that the cache holds.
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

/// Why a pod cannot have an object.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0} {1:?} not found")]
    NotFound(Kind, String),
    #[error("cannot read {0} {1:?}: {2}")]
    Unreadable(Kind, String, super::Error),
}

/// The decoded data of a ConfigMap or a Secret. It has no `Debug`, so that it cannot reach a log.
#[derive(Default, PartialEq)]
pub struct Content {
    pub uid: String,
    pub data: BTreeMap<String, Vec<u8>>,
    /// A ConfigMap's `binaryData`, which reaches files but not the environment.
    pub binary_data: BTreeMap<String, Vec<u8>>,
    pub secret_type: String,
    pub is_immutable: bool,
}

/// A ConfigMap or a Secret as the API server sends it.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct RawObject {
    metadata: keelet_model::ObjectReference,
    data: BTreeMap<String, Option<String>>,
    binary_data: BTreeMap<String, Option<String>>,
    r#type: String,
    immutable: Option<bool>,
}

impl RawObject {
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
    /// The last known content, or `None` if the object does not exist. It is kept while the API server is unreachable.
    Known(Option<Arc<Content>>),
}

struct SharedWatch {
    state: watch::Receiver<State>,
    _task: AbortOnDropHandle<()>,
}

/// An object's kind, namespace and name.
type Key = (Kind, String, String);

/// Hands out [`Reader`]s, and lets them share their watches.
#[derive(Clone)]
pub struct ObjectCache {
    api: ApiClient,
    watched: Arc<Mutex<HashMap<Key, Weak<SharedWatch>>>>,
}

impl ObjectCache {
    pub fn new(api: ApiClient) -> Self {
        Self { api, watched: Arc::default() }
    }

    pub fn reader(&self, namespace: &str) -> Reader {
        Reader { objects: self.clone(), namespace: namespace.into(), subscriptions: Mutex::default() }
    }

    fn shared_watch(&self, kind: Kind, namespace: &str, name: &str) -> Arc<SharedWatch> {
        let mut watched = lock(&self.watched);
        let key = (kind, namespace.to_owned(), name.to_owned());
        if let Some(shared) = watched.get(&key).and_then(Weak::upgrade) {
            return shared;
        }
        let collection = match kind {
            Kind::ConfigMap => resource_path::namespaced_collection::<v1::ConfigMap>(namespace),
            Kind::Secret => resource_path::namespaced_collection::<v1::Secret>(namespace),
        };
        let (sender, state) = watch::channel(State::Loading);
        let reflector =
            Reflector::new(self.api.clone(), &collection, &format!("metadata.name={name}")).with_offline_cache();
        let task = supervisor::spawn("object watch", publish_changes(reflector, kind, sender));
        let shared = Arc::new(SharedWatch { state, _task: AbortOnDropHandle::new(task) });
        watched.retain(|_, other| other.strong_count() > 0);
        watched.insert(key, Arc::downgrade(&shared));
        shared
    }
}

async fn publish_changes(mut reflector: Reflector<RawObject>, kind: Kind, state: watch::Sender<State>) {
    let started = Instant::now();
    loop {
        let next = match reflector.try_next().await {
            Ok(change) => State::Known(change.into_only_object().map(|raw| Arc::new(raw.into_content(kind)))),
            Err(_) if matches!(*state.borrow(), State::Known(_)) => continue,
            Err(error) if error.is(StatusCode::FORBIDDEN) && started.elapsed() < authorizer_lag::MAX_LAG => continue,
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
    subscriptions: Mutex<HashMap<(Kind, String), Subscription>>,
}

struct Subscription {
    receiver: watch::Receiver<State>,
    _shared: Arc<SharedWatch>,
}

impl Reader {
    /// Waits for the object's first list. Returns `None` if the object is missing and `optional`.
    pub async fn get(&self, kind: Kind, name: &str, optional: bool) -> Result<Option<Arc<Content>>, Error> {
        loop {
            let (state, mut receiver) = self.subscribe(kind, name);
            match state {
                State::Loading => drop(receiver.changed().await),
                State::Unreadable(cause) => return Err(Error::Unreadable(kind, name.into(), cause)),
                State::Known(None) if !optional => return Err(Error::NotFound(kind, name.into())),
                State::Known(content) => return Ok(content),
            }
        }
    }

    /// Starts watching an object that will be needed.
    pub fn prefetch(&self, kind: Kind, name: &str) {
        self.subscribe(kind, name);
    }

    /// Replaces the values of the namespace's watched Secrets in text that comes from a container or the runtime.
    pub fn redact(&self, mut text: String) -> String {
        let watched = lock(&self.objects.watched);
        let own =
            watched.iter().filter(|((kind, namespace, _), _)| *kind == Kind::Secret && *namespace == self.namespace);
        let states: Vec<_> = own.filter_map(|(_, shared)| Some(shared.upgrade()?.state.borrow().clone())).collect();
        let secrets = states.iter().filter_map(|state| if let State::Known(it) = state { it.as_ref() } else { None });
        let values = secrets.flat_map(|secret| secret.data.values()).filter_map(|value| str::from_utf8(value).ok());
        let mut values: Vec<&str> = values.map(str::trim).filter(|value| value.len() >= MIN_REDACTED_LENGTH).collect();
        // The longest value goes first, because one value may contain another.
        values.sort_by_key(|value| std::cmp::Reverse(value.len()));
        for value in values {
            text = text.replace(value, "[secret]");
        }
        text
    }

    /// Watches the object from now on. Returns its current state, which is marked as read, and a receiver of later
    /// ones.
    fn subscribe(&self, kind: Kind, name: &str) -> (State, watch::Receiver<State>) {
        let mut subscriptions = lock(&self.subscriptions);
        let Subscription { receiver, .. } = subscriptions.entry((kind, name.to_owned())).or_insert_with(|| {
            let shared = self.objects.shared_watch(kind, &self.namespace, name);
            Subscription { receiver: shared.state.clone(), _shared: shared }
        });
        let state = receiver.borrow_and_update().clone();
        (state, receiver.clone())
    }

    /// Returns when an object differs from what was last read of it.
    pub async fn changed(&self) {
        let receivers: Vec<_> =
            lock(&self.subscriptions).values().map(|subscription| subscription.receiver.clone()).collect();
        if receivers.is_empty() {
            return std::future::pending().await;
        }
        drop(
            select_all(receivers.into_iter().map(|mut receiver| Box::pin(async move { receiver.changed().await })))
                .await,
        );
        lock(&self.subscriptions).values_mut().for_each(|subscription| subscription.receiver.mark_unchanged());
    }
}
