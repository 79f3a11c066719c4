//! The image manager, which applies a container's pull policy and records the events about its image.

use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use keelet_config::{Config, GoDuration};
use keelet_model::PullPolicy;
use tracing::warn;

use super::credential_providers::CredentialProviders;
use super::early_pulls::{self, EarlyPull};
use super::error::ImageError;
use super::pull_manager::{self, PullManager};
use super::pull_outcome::{PullError, Pulled};
use super::puller::Puller;
use super::reference::ImageReference;
use super::request::ImageRequest;
use super::verification::Verifier;
use crate::client::ApiClient;
use crate::runtime::{Runtime, cri};

/// Under the policy `Always`, an early pull that ended longer ago is repeated, since the tag may have moved meanwhile.
const MAX_EARLY_PULL_AGE: Duration = Duration::from_secs(5);

/// Provides the images of all pods on the node.
pub struct ImageManager {
    config: Arc<Config>,
    runtime: Runtime,
    providers: CredentialProviders,
    pull_manager: PullManager,
    puller: Puller,
}

impl ImageManager {
    /// Reads the configuration of the credential providers and the pull records, and changes nothing on the node.
    pub fn new(config: Arc<Config>, runtime: Runtime, api: ApiClient) -> Result<Self, keelet_config::Error> {
        Ok(Self {
            providers: CredentialProviders::load(&config, api)?,
            pull_manager: PullManager::new(&config.paths.root, runtime.clone())
                .map_err(|error| keelet_config::Error::new("--root-dir", error))?,
            puller: Puller::new(&config, runtime.clone()),
            config,
            runtime,
        })
    }

    /// Returns the container's image, after pulling it if the pull policy or the pod's credentials call for that.
    pub async fn ensure_exists(&self, request: ImageRequest<'_>) -> Result<cri::Image, ImageError> {
        let events = request.events;
        let image = request.image;
        let with_event = |reason: &str, error: ImageError| {
            events.warning(reason, error.to_string());
            error
        };
        let reference = ImageReference::parse(image)
            .map_err(|cause| with_event("InspectFailed", ImageError::InvalidName { image: image.clone(), cause }))?;

        let policy = request.pull_policy;
        let mut early_pull = request.early_pulls.take(image);
        // A failure before the container's turn does not count, since its cause may have gone.
        let pulled_early = match early_pull.take_if(|pull| pull.has_ended()) {
            Some(ended) => ended.outcome().await.and_then(Result::ok),
            None => None,
        };
        let announce = || events.normal("Pulling", format!("Pulling image {image:?}"));
        if reference.is_always_pulled(policy) {
            if let Some(pulled) = pulled_early.filter(|pulled| pulled.ended_at.elapsed() < MAX_EARLY_PULL_AGE) {
                announce();
                return Ok(report_pulled(&request, pulled));
            }
        } else {
            let present = self
                .usable_image(&request, &reference)
                .await
                .map_err(|cause| with_event("InspectFailed", ImageError::Inspect { image: image.clone(), cause }))?;
            match (present, pulled_early) {
                (Some(present), Some(pulled)) => {
                    announce();
                    return Ok(report_pulled(&request, Pulled { image: present, ..pulled }));
                }
                (Some(present), None) => {
                    events.normal("Pulled", format!("Container image {image:?} already present on machine"));
                    return Ok(present);
                }
                (None, _) => {}
            }
            // An image that the pod may not use gets the same message, which must not reveal what other pods run.
            if policy == PullPolicy::Never {
                return Err(with_event("ErrImageNeverPull", ImageError::NeverPull { image: image.clone() }));
            }
        }
        if let Some(last_failure) = request.backing_off_from {
            events.normal("BackOff", format!("Back-off pulling image {image:?}"));
            return Err(ImageError::BackOff { image: image.clone(), last_failure: last_failure.into() });
        }

        announce();
        let outcome = match OptionFuture::from(early_pull.map(EarlyPull::outcome)).await.flatten() {
            Some(outcome) => outcome,
            None => self.pull(&request, &reference).await,
        };
        let pulled = outcome.map_err(|cause| {
            events.warning("Failed", format!("Failed to pull image {image:?}: {cause}"));
            ImageError::Pull(cause)
        })?;
        Ok(report_pulled(&request, pulled))
    }

    /// Whether the policy is sure to call for a pull. If in doubt, that is left to the container's turn.
    pub async fn will_pull(&self, image: &str, policy: PullPolicy) -> bool {
        let Some(reference) = ImageReference::parse(image).ok().filter(|_| policy != PullPolicy::Never) else {
            return false;
        };
        let spec = cri::ImageSpec { image: reference.pullable.clone(), ..Default::default() };
        reference.is_always_pulled(policy) || matches!(self.runtime.image_status(spec).await, Ok(None))
    }

    /// Pulls an image ahead of its container's turn, without events about it.
    pub async fn pull_early(&self, request: ImageRequest<'_>) -> early_pulls::Outcome {
        Some(self.pull(&request, &ImageReference::parse(request.image).ok()?).await)
    }

    async fn pull(&self, request: &ImageRequest<'_>, reference: &ImageReference) -> Result<Pulled, PullError> {
        let outcome = self.puller.pull_and_record(request, reference, &self.providers, &self.pull_manager).await;
        if let Err(error) = self.pull_manager.remove_finished_intents().await {
            warn!(%error, "cannot close the record of an image pull");
        }
        outcome
    }

    /// Removes the pull records of images that the runtime no longer has.
    pub async fn prune_records(&self) {
        if let Err(error) = self.pull_manager.prune().await {
            warn!(%error, "cannot remove the pull records of images that are gone");
        }
    }

    /// Returns the image if the node has it and the pod may use it without a pull.
    async fn usable_image(
        &self,
        request: &ImageRequest<'_>,
        reference: &ImageReference,
    ) -> Result<Option<cri::Image>, pull_manager::Error> {
        let Some(image) = self.runtime.image_status(request.image_spec(reference.pullable.clone())).await? else {
            return Ok(None);
        };
        let verifier = Verifier {
            config: &self.config.kubelet,
            runtime: &self.runtime,
            providers: &self.providers,
            pull_manager: &self.pull_manager,
        };
        Ok(verifier.may_use(request, reference, &image).await?.then_some(image))
    }
}

fn report_pulled(request: &ImageRequest<'_>, pulled: Pulled) -> cri::Image {
    let took = in_milliseconds(pulled.took);
    let total = in_milliseconds((pulled.ended_at - pulled.requested_at).max(pulled.took));
    let size = pulled.image.size;
    let image = request.image;
    request.events.normal(
        "Pulled",
        format!("Successfully pulled image {image:?} in {took} ({total} including waiting). Image size: {size} bytes."),
    );
    pulled.image
}

fn in_milliseconds(duration: Duration) -> GoDuration {
    GoDuration(Duration::from_millis(duration.as_millis() as u64))
}
