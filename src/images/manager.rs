//! The image manager, which applies a container's pull policy and records the events about its image.

use std::sync::Arc;
use std::time::Duration;

use keelet_config::{Config, GoDuration};
use keelet_model::PullPolicy;
use tokio::time::Instant;
use tracing::warn;

use super::credential_providers::CredentialProviders;
use super::error::ImageError;
use super::pull_manager::{self, PullManager};
use super::puller::Puller;
use super::reference::ImageReference;
use super::request::ImageRequest;
use super::verification::Verifier;
use crate::client::ApiClient;
use crate::runtime::{Runtime, cri};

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
        let always_pulls = policy == PullPolicy::Always || (policy == PullPolicy::ByTag && reference.is_latest);
        if !always_pulls {
            let present = self
                .usable_image(&request, &reference)
                .await
                .map_err(|cause| with_event("InspectFailed", ImageError::Inspect { image: image.clone(), cause }))?;
            if let Some(present) = present {
                events.normal("Pulled", format!("Container image {image:?} already present on machine"));
                return Ok(present);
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

        events.normal("Pulling", format!("Pulling image {image:?}"));
        let requested_at = Instant::now();
        let outcome = self.puller.pull_and_record(&request, &reference, &self.providers, &self.pull_manager).await;
        if let Err(error) = self.pull_manager.remove_finished_intents().await {
            warn!(%error, "cannot close the record of an image pull");
        }
        let (pulled, took) = outcome.map_err(|cause| {
            events.warning("Failed", format!("Failed to pull image {image:?}: {cause}"));
            ImageError::Pull(cause)
        })?;
        let took = in_milliseconds(took);
        let total = in_milliseconds(requested_at.elapsed());
        let size = pulled.size;
        events.normal(
            "Pulled",
            format!(
                "Successfully pulled image {image:?} in {took} ({total} including waiting). Image size: {size} bytes."
            ),
        );
        Ok(pulled)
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

fn in_milliseconds(duration: Duration) -> GoDuration {
    GoDuration(Duration::from_millis(duration.as_millis() as u64))
}
