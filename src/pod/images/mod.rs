//! Getting a container's image onto the node.

mod keyring;
mod providers;
mod reference;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::Obstacle;
use crate::cluster::Api;
use crate::cluster::events::Recorder;
use crate::cluster::model::{Container, Pod, PullPolicy};
use crate::cluster::objects::{Kind, Reader};
use crate::cluster::pacing::Throttle;
use crate::config::{self, Config, GoDuration};
use crate::cri::{Runtime, wire};
use crate::host::blocking;
use keyring::Keyring;
use providers::Providers;
use reference::Reference;

pub const PULL_FAILED: &str = "ErrImagePull";
pub const PULL_BACK_OFF: &str = "ImagePullBackOff";

pub struct Images {
    config: Arc<Config>,
    runtime: Runtime,
    providers: Providers,
    slots: Semaphore,
    throttle: Throttle,
}

pub struct Request<'a> {
    pub pod: &'a Pod,
    pub container: &'a Container,
    pub sandbox: &'a wire::SandboxConfig,
    pub secrets: &'a Reader,
    pub events: &'a Recorder,
    /// Why the last pull failed, for as long as the next has to wait.
    pub backing_off_from: Option<&'a str>,
}

impl Images {
    pub fn new(config: Arc<Config>, runtime: Runtime, api: Api) -> Result<Self, config::Error> {
        let kubelet = &config.kubelet;
        let parallel = if kubelet.serialize_image_pulls { Some(1) } else { kubelet.max_parallel_image_pulls };
        Ok(Self {
            providers: Providers::load(&config.options, api)?,
            slots: Semaphore::new(parallel.map_or(Semaphore::MAX_PERMITS, |count| count as usize)),
            throttle: Throttle::new(kubelet.registry_pull_qps, kubelet.registry_burst),
            config,
            runtime,
        })
    }

    pub(super) async fn ensure(&self, request: Request<'_>) -> Result<wire::Image, Obstacle> {
        let (events, image) = (request.events, &request.container.image);
        let refuse = |event: &str, reason, message: String| {
            events.warning(event, &message);
            Obstacle::new(reason, message)
        };
        let reference = Reference::parse(image).map_err(|problem| {
            refuse("InspectFailed", "InvalidImageName", format!("Failed to parse image name {image:?}: {problem}"))
        })?;
        let name = |image: String| wire::ImageName {
            image,
            annotations: request.pod.meta.annotations.clone(),
            ..Default::default()
        };
        let inspect = async |name| {
            let found = self.runtime.image(name).await;
            found.map_err(|error| {
                refuse("InspectFailed", "ImageInspectError", format!("Failed to inspect image {image:?}: {error}"))
            })
        };

        let policy = request.container.image_pull_policy;
        if policy != PullPolicy::Always && !(policy == PullPolicy::ByTag && reference.is_latest) {
            if let Some(present) = inspect(name(reference.pullable.clone())).await? {
                events.normal("Pulled", format!("Container image {image:?} already present on machine"));
                return Ok(present);
            }
            if policy == PullPolicy::Never {
                let message = format!("Container image {image:?} is not present with pull policy of Never");
                return Err(refuse("ErrImageNeverPull", "ErrImageNeverPull", message));
            }
        }
        if let Some(cause) = request.backing_off_from {
            events.normal("BackOff", format!("Back-off pulling image {image:?}"));
            return Err(Obstacle::new(
                PULL_BACK_OFF,
                format!("Back-off pulling image {image:?}: {PULL_FAILED}: {cause}"),
            ));
        }

        events.normal("Pulling", format!("Pulling image {image:?}"));
        let asked = Instant::now();
        let (id, took) =
            self.pull(&request, &reference.repository, name(reference.pullable)).await.map_err(|cause| {
                events.warning("Failed", format!("Failed to pull image {image:?}: {cause}"));
                Obstacle::new(PULL_FAILED, cause)
            })?;
        let pulled = inspect(name(id))
            .await?
            .ok_or_else(|| Obstacle::new(PULL_FAILED, "the image was removed right after its pull"))?;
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

    /// Tries each credential in turn. Returns the image's id, and the time without the wait for a turn.
    async fn pull(
        &self,
        request: &Request<'_>,
        repository: &str,
        name: wire::ImageName,
    ) -> Result<(String, Duration), String> {
        let mut credentials: Vec<_> = self.credentials(request, repository).await.into_iter().map(Some).collect();
        if credentials.is_empty() {
            credentials.push(None);
        }
        let _slot = self.slots.acquire().await;
        self.throttle.pass().await;
        let (started, mut problems) = (Instant::now(), Vec::new());
        for credentials in credentials {
            match self
                .runtime
                .pull(wire::Pull {
                    name: Some(name.clone()),
                    credentials,
                    sandbox_config: Some(request.sandbox.clone()),
                })
                .await
            {
                Ok(id) => return Ok((id, started.elapsed())),
                Err(error) => problems.push(error.message),
            }
        }
        problems.dedup();
        Err(problems.join("; "))
    }

    /// From the pod's Secrets, then the node's Docker config, then the provider plugins.
    async fn credentials(&self, request: &Request<'_>, repository: &str) -> Vec<wire::Credentials> {
        let mut from_secrets = Keyring::default();
        for secret in request.pod.spec.image_pull_secrets.iter().filter(|secret| !secret.name.is_empty()) {
            let content =
                request.secrets.get(Kind::Secret, &secret.name, false).await.map_err(|error| error.to_string());
            if let Err(problem) = content.and_then(|content| from_secrets.add_secret(&content.unwrap_or_default())) {
                let message = format!(
                    "Unable to use the image pull secret {} ({problem}); the pull may not succeed.",
                    secret.name
                );
                request.events.warning("FailedToRetrieveImagePullSecret", message);
            }
        }
        let root = self.config.paths.root.clone();
        let mut keyrings = vec![from_secrets, blocking(move || Keyring::of_node(&root)).await];
        keyrings.extend(self.providers.keyrings(request.pod, repository).await);
        keyrings.iter().flat_map(|keyring| keyring.lookup(repository)).collect()
    }
}
