//! Getting a container's image onto the node.

mod keyring;
mod providers;
mod pull_manager;
mod records;
mod reference;
mod verification;

use std::sync::Arc;
use std::time::Duration;

use keelet_config::{Config, GoDuration};
use keelet_host::blocking;
use keelet_model::{Container, Pod, PullPolicy};
use tokio::sync::Semaphore;
use tokio::time::Instant;
use tracing::warn;

use self::keyring::{Keyring, TrackedCredentials};
use self::providers::Providers;
use self::pull_manager::PullManager;
use self::records::CredentialSource;
use self::reference::Reference;
pub use self::verification::borrowed_images;
use crate::client::ApiClient;
use crate::client::events::EventRecorder;
use crate::client::objects::Reader;
use crate::flow_control::RateLimiter;
use crate::runtime::{Runtime, wire};

pub const PULL_FAILED: &str = "ErrImagePull";
pub const PULL_BACK_OFF: &str = "ImagePullBackOff";

/// Why a container cannot have its image. The reason goes into the container's status.
#[derive(Debug)]
pub struct Unavailable {
    pub reason: &'static str,
    pub message: String,
}

impl Unavailable {
    fn new(reason: &'static str, message: impl ToString) -> Self {
        Self { reason, message: message.to_string() }
    }
}

pub struct Images {
    config: Arc<Config>,
    runtime: Runtime,
    providers: Providers,
    pull_manager: PullManager,
    slots: Semaphore,
    throttle: RateLimiter,
}

pub struct Request<'a> {
    pub pod: &'a Pod,
    pub container: &'a Container,
    pub sandbox: &'a wire::PodSandboxConfig,
    pub secrets: &'a Reader,
    pub events: &'a EventRecorder,
    /// Why the last pull failed, for as long as the next has to wait.
    pub backing_off_from: Option<&'a str>,
}

/// A pull that has succeeded.
struct Pulled {
    image_ref: String,
    source: CredentialSource,
    /// Without the wait for a turn.
    took: Duration,
}

impl Images {
    pub fn new(config: Arc<Config>, runtime: Runtime, api: ApiClient) -> Result<Self, keelet_config::Error> {
        let kubelet = &config.kubelet;
        let parallel = if kubelet.serialize_image_pulls { Some(1) } else { kubelet.max_parallel_image_pulls };
        Ok(Self {
            providers: Providers::load(&config.options, api)?,
            pull_manager: PullManager::new(&config.paths.root, runtime.clone())
                .map_err(|error| keelet_config::Error::new("--root-dir", error))?,
            slots: Semaphore::new(parallel.map_or(Semaphore::MAX_PERMITS, |count| count as usize)),
            throttle: RateLimiter::new(kubelet.registry_pull_qps, kubelet.registry_burst),
            config,
            runtime,
        })
    }

    pub async fn ensure(&self, request: Request<'_>) -> Result<wire::Image, Unavailable> {
        let events = request.events;
        let image = &request.container.image;
        let refuse = |event: &str, reason, message: String| {
            events.warning(event, &message);
            Unavailable::new(reason, message)
        };
        let reference = Reference::parse(image).map_err(|problem| {
            refuse("InspectFailed", "InvalidImageName", format!("Failed to parse image name {image:?}: {problem}"))
        })?;
        let name = |image: String| wire::ImageSpec {
            image,
            annotations: request.pod.meta.annotations.clone(),
            ..Default::default()
        };
        let uninspectable = |error: &dyn std::error::Error| {
            refuse("InspectFailed", "ImageInspectError", format!("Failed to inspect image {image:?}: {error}"))
        };
        let inspect = async |name| self.runtime.image_status(name).await.map_err(|error| uninspectable(&error));

        let policy = request.container.image_pull_policy;
        if policy != PullPolicy::Always && !(policy == PullPolicy::ByTag && reference.is_latest) {
            if let Some(present) = inspect(name(reference.pullable.clone())).await?
                && self.may_use(&request, &reference, &present).await.map_err(|error| uninspectable(&error))?
            {
                events.normal("Pulled", format!("Container image {image:?} already present on machine"));
                return Ok(present);
            }
            // The same words for an image that the pod may not use, so that they do not tell what others run.
            if policy == PullPolicy::Never {
                let message = format!("Container image {image:?} is not present with pull policy of Never");
                return Err(refuse("ErrImageNeverPull", "ErrImageNeverPull", message));
            }
        }
        if let Some(cause) = request.backing_off_from {
            events.normal("BackOff", format!("Back-off pulling image {image:?}"));
            return Err(Unavailable::new(
                PULL_BACK_OFF,
                format!("Back-off pulling image {image:?}: {PULL_FAILED}: {cause}"),
            ));
        }

        events.normal("Pulling", format!("Pulling image {image:?}"));
        let asked = Instant::now();
        let outcome = self.pull_and_record(&request, &reference, name).await;
        if let Err(error) = self.pull_manager.settle_intents().await {
            warn!(%error, "cannot close the record of an image pull");
        }
        let (pulled, took) = outcome.map_err(|cause| {
            events.warning("Failed", format!("Failed to pull image {image:?}: {cause}"));
            Unavailable::new(PULL_FAILED, cause)
        })?;
        let [took, in_all] =
            [took, asked.elapsed()].map(|span| GoDuration(Duration::from_millis(span.as_millis() as u64)));
        let size = pulled.size;
        events.normal(
            "Pulled",
            format!(
                "Successfully pulled image {image:?} in {took} ({in_all} including waiting). Image size: {size} bytes."
            ),
        );
        Ok(pulled)
    }

    /// Forgets who has pulled the images that are gone.
    pub async fn prune_records(&self) {
        if let Err(error) = self.pull_manager.prune().await {
            warn!(%error, "cannot remove the pull records of images that are gone");
        }
    }

    /// Returns the image, and the time without the wait for a turn.
    async fn pull_and_record(
        &self,
        request: &Request<'_>,
        reference: &Reference,
        name: impl Fn(String) -> wire::ImageSpec,
    ) -> Result<(wire::Image, Duration), String> {
        // Pulls are recorded under every policy, so that a stricter one later finds them.
        let _pulling = self.pull_manager.begin_pull(&reference.pullable).await.map_err(|error| error.to_string())?;
        let Pulled { image_ref, source, took } =
            self.pull(request, &reference.repository, name(reference.pullable.clone())).await?;
        let image = self.runtime.image_status(name(image_ref)).await.map_err(|error| error.to_string())?;
        let image = image.ok_or("the image was removed right after its pull")?;
        self.pull_manager.add(&image.id, &reference.repository, source).await.map_err(|error| error.to_string())?;
        Ok((image, took))
    }

    /// Tries the pod's Secrets, then the node's Docker config, then the provider plugins. Those can be slow, so they
    /// are asked only if the others have failed.
    async fn pull(&self, request: &Request<'_>, repository: &str, name: wire::ImageSpec) -> Result<Pulled, String> {
        let root = self.config.paths.root.clone();
        let mut stored = self.secrets_of(request).await.lookup(repository);
        stored.extend(blocking(move || Keyring::of_node(&root)).await.lookup(repository));
        let mut problems = Vec::new();
        if let Some(pulled) =
            self.pull_with(request, &name, stored.into_iter().map(Some).collect(), &mut problems).await
        {
            return Ok(pulled);
        }
        let provided = self.providers.credentials(request.pod, repository).await;
        let anonymous = (provided.is_empty() && problems.is_empty()).then_some(None);
        let rest = provided.into_iter().map(Some).chain(anonymous).collect();
        let pulled = self.pull_with(request, &name, rest, &mut problems).await;
        problems.dedup();
        pulled.ok_or_else(|| problems.join("; "))
    }

    /// Tries each login in turn, where `None` is an anonymous pull, and adds the failures to `problems`.
    async fn pull_with(
        &self,
        request: &Request<'_>,
        name: &wire::ImageSpec,
        logins: Vec<Option<TrackedCredentials>>,
        problems: &mut Vec<String>,
    ) -> Option<Pulled> {
        if logins.is_empty() {
            return None;
        }
        let _slot = self.slots.acquire().await;
        self.throttle.pass().await;
        let started = Instant::now();
        for login in logins {
            let (credentials, source) = login.map(|login| (login.credentials, login.source)).unzip();
            let pull = wire::PullImageRequest {
                image: Some(name.clone()),
                auth: credentials,
                sandbox_config: Some(request.sandbox.clone()),
            };
            match self.runtime.pull_image(pull).await {
                Ok(image_ref) => {
                    let source = source.unwrap_or(CredentialSource::Node);
                    return Some(Pulled { image_ref, source, took: started.elapsed() });
                }
                Err(error) => problems.push(error.message),
            }
        }
        None
    }

    /// The logins in the pod's pull secrets. A Secret that cannot be used gets an event.
    async fn secrets_of(&self, request: &Request<'_>) -> Keyring {
        let (keyring, problems) = Keyring::of_pod(request.pod, request.secrets).await;
        for (name, problem) in problems {
            let message = format!("Unable to use the image pull secret {name} ({problem}); the pull may not succeed.");
            request.events.warning("FailedToRetrieveImagePullSecret", message);
        }
        keyring
    }
}
