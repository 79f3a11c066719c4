//! Pulls an image through the runtime, with each of the credentials that match it.

use std::path::PathBuf;
use std::time::Duration;

use keelet_config::Config;
use keelet_host::blocking;
use tokio::time::Instant;

use super::credential_providers::CredentialProviders;
use super::keyring::{Keyring, TrackedCredentials};
use super::pull_manager::PullManager;
use super::pull_outcome::{PullError, Pulled};
use super::pull_records::CredentialSource;
use super::reference::ImageReference;
use super::request::ImageRequest;
use super::shared_pulls::SharedPulls;
use crate::metrics::Histogram;
use crate::runtime::{Runtime, cri};

static PULL_DURATION: Histogram = Histogram::with_buckets(
    "kubelet_image_pull_duration_seconds",
    "The times of pulls",
    &["image_size_in_bytes"],
    &[1., 5., 10., 20., 30., 60., 120., 180., 240., 300., 360., 480., 600., 900., 1200., 1800., 2700., 3600.],
);

/// All pulls of the node go through one puller.
pub struct Puller {
    runtime: Runtime,
    root_dir: PathBuf,
    calls: SharedPulls,
}

/// The attempt that has succeeded.
struct Attempt {
    image_ref: String,
    source: CredentialSource,
    took: Duration,
}

impl Puller {
    pub fn new(config: &Config, runtime: Runtime) -> Self {
        Self { calls: SharedPulls::new(&config.kubelet, runtime.clone()), runtime, root_dir: config.paths.root.clone() }
    }

    pub async fn pull_and_record(
        &self,
        request: &ImageRequest<'_>,
        reference: &ImageReference,
        providers: &CredentialProviders,
        pull_manager: &PullManager,
    ) -> Result<Pulled, PullError> {
        let requested_at = Instant::now();
        // Pulls are recorded under every verification policy, so that a stricter policy finds the records later.
        let _guard = pull_manager.begin_pull(&reference.pullable).await?;
        let Attempt { image_ref, source, took } = self.pull(request, reference, providers).await?;
        let image = self.runtime.image_status(request.image_spec(image_ref)).await?.ok_or(PullError::Removed)?;
        pull_manager.record_credentials(&image.id, &reference.repository, source).await?;
        PULL_DURATION.with(&[size_class(image.size)]).observe(took.as_secs_f64());
        Ok(Pulled { image, took, requested_at, ended_at: Instant::now() })
    }

    /// Tries the pod's Secrets, then the node's Docker config, then the provider plugins. Plugins can be slow, so they
    /// are asked only if the others have failed.
    async fn pull(
        &self,
        request: &ImageRequest<'_>,
        reference: &ImageReference,
        providers: &CredentialProviders,
    ) -> Result<Attempt, PullError> {
        let repository = &reference.repository;
        let root_dir = self.root_dir.clone();
        let mut configured = request.pull_secrets().await.lookup(repository);
        configured.extend(blocking(move || Keyring::of_node(&root_dir)).await.lookup(repository));
        let configured = configured.into_iter().map(Some).collect();
        let mut failures = Vec::new();
        let pulled = self.pull_with(request, reference, configured, &mut failures).await;
        if let Some(pulled) = pulled {
            return Ok(pulled);
        }
        let provided = providers.credentials(request.pod, repository).await;
        let anonymous = (provided.is_empty() && failures.is_empty()).then_some(None);
        let rest = provided.into_iter().map(Some).chain(anonymous).collect();
        let pulled = self.pull_with(request, reference, rest, &mut failures).await;
        failures.dedup();
        pulled.ok_or(PullError::AllAttemptsFailed(failures))
    }

    /// Tries each of the `candidates` in turn, where `None` is an anonymous pull, and adds the errors to `failures`.
    async fn pull_with(
        &self,
        request: &ImageRequest<'_>,
        reference: &ImageReference,
        candidates: Vec<Option<TrackedCredentials>>,
        failures: &mut Vec<String>,
    ) -> Option<Attempt> {
        for candidate in candidates {
            let (credentials, source) = candidate.map(|tracked| (tracked.credentials, tracked.source)).unzip();
            let pull = cri::PullImageRequest {
                image: Some(request.image_spec(reference.pullable.clone())),
                auth: credentials,
                sandbox_config: Some(request.sandbox.clone()),
            };
            match self.calls.pull(request, pull, reference.is_always_pulled(request.pull_policy)).await {
                Ok((image_ref, took)) => {
                    return Some(Attempt { image_ref, source: source.unwrap_or(CredentialSource::Node), took });
                }
                Err(message) => failures.push(message),
            }
        }
        None
    }
}

/// Returns the kubelet's label for an image's size.
fn size_class(bytes: u64) -> &'static str {
    const MB: u64 = 1 << 20;
    const GB: u64 = 1 << 30;
    let upper_bounds = [
        (0, "N/A"),
        (10 * MB, "0-10MB"),
        (100 * MB, "10MB-100MB"),
        (500 * MB, "100MB-500MB"),
        (GB, "500MB-1GB"),
        (5 * GB, "1GB-5GB"),
        (10 * GB, "5GB-10GB"),
        (20 * GB, "10GB-20GB"),
        (30 * GB, "20GB-30GB"),
        (40 * GB, "30GB-40GB"),
        (60 * GB, "40GB-60GB"),
        (100 * GB, "60GB-100GB"),
    ];
    upper_bounds.into_iter().find(|(bound, _)| bytes <= *bound).map_or("GT100GB", |(_, label)| label)
}
