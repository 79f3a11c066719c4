//! The content of configMap, secret, downwardAPI and projected volumes.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::try_join_all;
use jiff::Timestamp;
use keelet_host::lock;
use keelet_host::mounts::namespace::on_host;
use keelet_model::{Fields, Files, Keys, Pod, Projection, TokenFile};
use tokio::time::{Instant, sleep};

use super::atomic_writer::{File, Payload};
use super::layout::Place;
use super::{Error, Volumes, atomic_writer, empty_dir};
use crate::client::objects::{Content, Kind, Reader};
use crate::client::tokens;
use crate::client::tokens::Token;

/// How often a wait for the wall clock looks at it.
const CLOCK_CHECK: Duration = Duration::from_secs(60);
/// A rewrite costs a second, and another for each of this many bytes.
const BYTES_PER_SECOND: usize = 128 << 10;
/// The cost that a volume may run up before its changes are merged.
const ALLOWANCE: Duration = Duration::from_secs(4);
const LONGEST_REST: Duration = Duration::from_secs(30);

type Sources = HashMap<(Kind, String), Arc<Content>>;

/// What one volume remembers between its updates.
pub struct Projector {
    objects: Reader,
    /// By the file's path.
    tokens: Mutex<HashMap<String, Token>>,
    renewal_error: Mutex<Option<Error>>,
    /// The immutable sources of the latest payload.
    immutable: Mutex<Sources>,
    /// Those that have reached the files. The pod keeps them, even if another object takes their name.
    pinned: Sources,
    /// When the cost of the rewrites so far has been paid off.
    paid_at: Instant,
    gathered_at: Timestamp,
    shows_the_pod: bool,
    hasher: RandomState,
    written: Option<u64>,
}

impl Projector {
    pub fn new(objects: Reader) -> Self {
        Self {
            objects,
            tokens: Mutex::default(),
            renewal_error: Mutex::default(),
            immutable: Mutex::default(),
            pinned: Sources::new(),
            paid_at: Instant::now(),
            gathered_at: Timestamp::MIN,
            shows_the_pod: false,
            hasher: RandomState::new(),
            written: None,
        }
    }

    /// Whether a change of the pod can change the files.
    pub fn shows_the_pod(&self) -> bool {
        self.shows_the_pod
    }

    /// Returns when a source has changed, or a token falls due. One whose renewal has failed is left to the back-off.
    pub async fn outdated(&self) {
        let due = lock(&self.tokens).values().map(|token| token.renew_at).filter(|at| *at > self.gathered_at).min();
        let renewal = async {
            while let Ok(left) = Duration::try_from(due?.duration_since(Timestamp::now())) {
                sleep(left.min(CLOCK_CHECK)).await;
            }
            Some(())
        };
        tokio::select! {
            () = self.objects.changed() => {}
            Some(()) = renewal => {}
        }
    }

    /// Returns at once, unless the files have been changing so fast that the next changes are better merged.
    pub async fn rested(&self) {
        sleep(self.paid_at.saturating_duration_since(Instant::now()).saturating_sub(ALLOWANCE)).await;
    }

    /// Of two sources with one path, the later wins.
    pub async fn gather(&mut self, volume: &Files, pod: &Pod, volumes: &Volumes) -> Result<Payload, Error> {
        self.shows_the_pod = volume.sources.iter().any(|source| matches!(source, Projection::DownwardApi(_)));
        self.gathered_at = Timestamp::now();
        lock(&self.immutable).clear();
        let mode = volume.default_mode;
        let parts = volume.sources.iter().map(async |source| match source {
            Projection::ConfigMap(keys) => self.keys(Kind::ConfigMap, keys, mode).await,
            Projection::Secret(keys) => self.keys(Kind::Secret, keys, mode).await,
            Projection::DownwardApi(fields) => fields_of(pod, fields, mode, volumes),
            Projection::ServiceAccountToken(file) => self.token(file, mode, pod, volumes).await,
            Projection::ClusterTrustBundle(_) => Err(Error::Unsupported("clusterTrustBundle".into())),
            Projection::PodCertificate(_) => Err(Error::Unsupported("podCertificate".into())),
        });
        Ok(try_join_all(parts.collect::<Vec<_>>()).await?.into_iter().flatten().collect())
    }

    pub async fn write(&mut self, payload: Payload, place: Place, carrier: empty_dir::Spec) -> Result<(), Error> {
        let digest = Some(self.hasher.hash_one(&payload));
        if digest != self.written {
            if self.written.take().is_some() {
                let bytes: usize = payload.values().map(|file| file.data.len()).sum();
                let cost = Duration::from_secs(1 + (bytes / BYTES_PER_SECOND) as u64).min(LONGEST_REST);
                self.paid_at = self.paid_at.max(Instant::now()) + cost;
            }
            on_host(move || atomic_writer::write(&carrier.set_up(&place)?.path, &payload, carrier.fs_group)).await?;
            self.written = digest;
        }
        self.pinned.extend(lock(&self.immutable).drain());
        Ok(())
    }

    /// A failed renewal leaves the old token in place, and holds up no other file. It still has to be tried again.
    pub fn take_renewal_error(&self) -> Result<(), Error> {
        lock(&self.renewal_error).take().map_or(Ok(()), Err)
    }

    async fn keys(&self, kind: Kind, keys: &Keys, default_mode: u32) -> Result<Payload, Error> {
        let source = (kind, keys.name.clone());
        let content = match self.pinned.get(&source) {
            Some(pinned) => pinned.clone(),
            None => self.objects.get(kind, &keys.name, keys.optional).await?.unwrap_or_default(),
        };
        if content.is_immutable {
            lock(&self.immutable).insert(source, content.clone());
        }
        let file = |data: &Vec<u8>, mode: Option<u32>| File {
            data: data.clone(),
            mode: mode.unwrap_or(default_mode),
            owner: None,
        };
        if keys.items.is_empty() {
            return Ok(content
                .data
                .iter()
                .chain(&content.binary_data)
                .map(|(key, data)| (key.clone(), file(data, None)))
                .collect());
        }
        let mut payload = Payload::new();
        for item in &keys.items {
            match content.data.get(&item.key).or(content.binary_data.get(&item.key)) {
                Some(data) => drop(payload.insert(item.path.clone(), file(data, item.mode))),
                None if keys.optional => {}
                None => {
                    return Err(Error::Invalid(format!(
                        "{kind} {:?} references non-existent key: {}",
                        keys.name, item.key
                    )));
                }
            }
        }
        Ok(payload)
    }

    async fn token(&self, file: &TokenFile, default_mode: u32, pod: &Pod, volumes: &Volumes) -> Result<Payload, Error> {
        let known = lock(&self.tokens).get(&file.path).cloned();
        let request = tokens::request(&volumes.api, pod, &file.audience, file.expiration_seconds);
        let key = format!("token {} {} {:?}", file.path, file.audience, file.expiration_seconds);
        let token = match known {
            Some(token) if token.renew_at > Timestamp::now() => token,
            old => match Box::pin(volumes.api.remembered(&pod.meta.uid, &key, request)).await {
                Ok(copy) if copy.renew_at <= self.gathered_at => {
                    *lock(&self.renewal_error) = Some(Error::Invalid("a token is due for renewal".into()));
                    copy
                }
                Ok(token) => token,
                Err(error) => {
                    let old = old.ok_or_else(|| Error::Token(error.clone()))?;
                    *lock(&self.renewal_error) = Some(Error::Token(error));
                    old
                }
            },
        };
        lock(&self.tokens).insert(file.path.clone(), token.clone());
        // Where it is known who reads the token, nobody else may.
        let owner = pod.sole_user();
        let mode = if owner.or(pod.spec.security_context.fs_group).is_some() { 0o600 } else { default_mode };
        Ok([(file.path.clone(), File { data: token.value.into(), mode, owner })].into())
    }
}

fn fields_of(pod: &Pod, fields: &Fields, default_mode: u32, volumes: &Volumes) -> Result<Payload, Error> {
    let files = fields.items.iter().map(|item| {
        let text = match &item.resource_field_ref {
            Some(resource) => resource.resolve(pod, None, &volumes.allocatable),
            None => item.field_ref.resolve(pod),
        };
        let file =
            File { data: text.map_err(Error::Invalid)?.into(), mode: item.mode.unwrap_or(default_mode), owner: None };
        Ok((item.path.clone(), file))
    });
    files.collect()
}
