//! The content of configMap, secret, downwardAPI and projected volumes.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::try_join_all;
use jiff::Timestamp;
use keelet_host::lock;
use keelet_host::mounts::namespace::on_host;
use keelet_model::{
    DownwardApiProjection, KeyProjection, Pod, ProjectedVolumeSource, ServiceAccountTokenProjection, VolumeProjection,
};
use tokio::time::{Instant, sleep};

use super::atomic_writer;
use super::atomic_writer::{FileProjection, Payload};
use super::empty_dir::EmptyDirSpec;
use super::error::Error;
use super::plugins::host::VolumeHost;
use super::pod_dirs::PodVolumeDir;
use crate::client::objects::{Content, Kind, Reader};
use crate::client::tokens;
use crate::client::tokens::Token;

/// How often a wait for a token's renewal reads the wall clock, which may jump.
const WALL_CLOCK_CHECK_PERIOD: Duration = Duration::from_secs(60);
/// For the rate limit, a rewrite costs one second, and another for each of this many bytes.
const BYTES_PER_SECOND: usize = 128 << 10;
/// The cost that a volume may run up before its rewrites are delayed, and so merged.
const REWRITE_BURST: Duration = Duration::from_secs(4);
const MAX_REWRITE_COST: Duration = Duration::from_secs(30);

type Sources = HashMap<(Kind, String), Arc<Content>>;

/// Writes the files of one volume, and remembers what it needs between updates.
pub struct Projector {
    objects: Reader,
    /// Keyed by the path of the token's file.
    tokens: Mutex<HashMap<String, Token>>,
    renewal_error: Mutex<Option<Error>>,
    /// The immutable sources of the latest payload.
    immutable: Mutex<Sources>,
    /// The immutable sources that have been written to the files. The pod keeps them, even if another object takes
    /// their name.
    pinned: Sources,
    /// The time at which the rate limit has absorbed the cost of all rewrites so far.
    throttled_until: Instant,
    collected_at: Timestamp,
    uses_downward_api: bool,
    hasher: RandomState,
    written_digest: Option<u64>,
}

impl Projector {
    pub fn new(objects: Reader) -> Self {
        Self {
            objects,
            tokens: Mutex::default(),
            renewal_error: Mutex::default(),
            immutable: Mutex::default(),
            pinned: Sources::new(),
            throttled_until: Instant::now(),
            collected_at: Timestamp::MIN,
            uses_downward_api: false,
            hasher: RandomState::new(),
            written_digest: None,
        }
    }

    /// Whether a change of the pod can change the files.
    pub fn uses_downward_api(&self) -> bool {
        self.uses_downward_api
    }

    /// Returns when a source has changed, or a token is due for renewal. A token whose renewal has failed is left to
    /// the caller's back-off.
    pub async fn wait_until_outdated(&self) {
        let due = lock(&self.tokens).values().map(|token| token.renew_at).filter(|at| *at > self.collected_at).min();
        let renewal = async {
            while let Ok(left) = Duration::try_from(due?.duration_since(Timestamp::now())) {
                sleep(left.min(WALL_CLOCK_CHECK_PERIOD)).await;
            }
            Some(())
        };
        tokio::select! {
            () = self.objects.changed() => {}
            Some(()) = renewal => {}
        }
    }

    /// Returns at once, unless the files have been changing so fast that the next changes are better merged.
    pub async fn wait_for_rate_limit(&self) {
        sleep(self.throttled_until.saturating_duration_since(Instant::now()).saturating_sub(REWRITE_BURST)).await;
    }

    /// Reads all sources of the volume. If two have the same path, the later one wins.
    pub async fn collect_payload(
        &mut self,
        volume: &ProjectedVolumeSource,
        pod: &Pod,
        host: &VolumeHost,
    ) -> Result<Payload, Error> {
        self.uses_downward_api = volume.sources.iter().any(|source| matches!(source, VolumeProjection::DownwardApi(_)));
        self.collected_at = Timestamp::now();
        lock(&self.immutable).clear();
        let mode = volume.default_mode;
        let parts = volume.sources.iter().map(async |source| match source {
            VolumeProjection::ConfigMap(keys) => self.keys(Kind::ConfigMap, keys, mode).await,
            VolumeProjection::Secret(keys) => self.keys(Kind::Secret, keys, mode).await,
            VolumeProjection::DownwardApi(fields) => downward_api_payload(pod, fields, mode, host),
            VolumeProjection::ServiceAccountToken(file) => self.token(file, mode, pod, host).await,
            VolumeProjection::ClusterTrustBundle(_) => Err(Error::Unsupported("clusterTrustBundle".into())),
            VolumeProjection::PodCertificate(_) => Err(Error::Unsupported("podCertificate".into())),
        });
        Ok(try_join_all(parts.collect::<Vec<_>>()).await?.into_iter().flatten().collect())
    }

    pub async fn write(
        &mut self,
        payload: Payload,
        volume_dir: PodVolumeDir,
        wrapped: EmptyDirSpec,
    ) -> Result<(), Error> {
        let digest = Some(self.hasher.hash_one(&payload));
        if digest != self.written_digest {
            let previous = self.written_digest.take();
            if previous.is_some() {
                let bytes: usize = payload.values().map(|file| file.data.len()).sum();
                let cost = Duration::from_secs(1 + (bytes / BYTES_PER_SECOND) as u64).min(MAX_REWRITE_COST);
                self.throttled_until = self.throttled_until.max(Instant::now()) + cost;
            }
            on_host(move || atomic_writer::write(&wrapped.set_up(&volume_dir)?.path, &payload, wrapped.fs_group))
                .await?;
            self.written_digest = digest;
        }
        self.pinned.extend(lock(&self.immutable).drain());
        Ok(())
    }

    /// Returns the error of a failed renewal, so that it is tried again. Such a failure leaves the old token in place,
    /// and holds up no other file.
    pub fn take_renewal_error(&self) -> Result<(), Error> {
        lock(&self.renewal_error).take().map_or(Ok(()), Err)
    }

    async fn keys(&self, kind: Kind, keys: &KeyProjection, default_mode: u32) -> Result<Payload, Error> {
        let source = (kind, keys.name.clone());
        let content = match self.pinned.get(&source) {
            Some(pinned) => pinned.clone(),
            None => self.objects.get(kind, &keys.name, keys.optional).await?.unwrap_or_default(),
        };
        if content.is_immutable {
            lock(&self.immutable).insert(source, content.clone());
        }
        let file = |data: &Vec<u8>, mode: Option<u32>| FileProjection {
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

    async fn token(
        &self,
        file: &ServiceAccountTokenProjection,
        default_mode: u32,
        pod: &Pod,
        host: &VolumeHost,
    ) -> Result<Payload, Error> {
        let known = lock(&self.tokens).get(&file.path).cloned();
        let request = tokens::request(&host.api, pod, &file.audience, file.expiration_seconds);
        let key = format!("token {} {} {:?}", file.path, file.audience, file.expiration_seconds);
        let token = match known {
            Some(token) if token.renew_at > Timestamp::now() => token,
            old => match Box::pin(host.api.with_offline_fallback(&pod.meta.uid, &key, request)).await {
                Ok(copy) if copy.renew_at <= self.collected_at => {
                    *lock(&self.renewal_error) = Some(Error::TokenRenewalDue);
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
        // If it is known which user or group reads the token, nobody else may.
        let owner = pod.common_run_as_user();
        let mode = if owner.or(pod.spec.security_context.fs_group).is_some() { 0o600 } else { default_mode };
        Ok([(file.path.clone(), FileProjection { data: token.value.into(), mode, owner })].into())
    }
}

fn downward_api_payload(
    pod: &Pod,
    fields: &DownwardApiProjection,
    default_mode: u32,
    host: &VolumeHost,
) -> Result<Payload, Error> {
    let files = fields.items.iter().map(|item| {
        let text = match &item.resource_field_ref {
            Some(resource) => resource.resolve(pod, None, &host.allocatable),
            None => item.field_ref.resolve(pod),
        };
        let file = FileProjection {
            data: text.map_err(|error| Error::Invalid(error.to_string()))?.into(),
            mode: item.mode.unwrap_or(default_mode),
            owner: None,
        };
        Ok((item.path.clone(), file))
    });
    files.collect()
}
