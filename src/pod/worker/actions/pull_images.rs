//! Begins to pull a pod's images before its containers need them.

use std::sync::Arc;

use keelet_model::{Container, PullPolicy};

use super::ActionRunner;
use crate::images::{ImageRequest, early_pulls};
use crate::pod::spec::sandbox;

impl ActionRunner {
    /// Covers the containers' own images and those that they mount.
    pub fn begin_early_pulls<'a>(self, containers: impl Iterator<Item = &'a Container>) {
        let pulls = self.early_pulls.clone();
        // The tasks must not keep what owns them alive.
        let runner = Arc::new(Self { early_pulls: Arc::default(), ..self });
        for container in containers {
            let volumes = container.volume_mounts.iter().filter_map(|mount| runner.pod.image_volume(&mount.name));
            let of_volumes = volumes.map(|volume| (&volume.reference, volume.pull_policy));
            for (image, policy) in of_volumes.chain([(&container.image, container.image_pull_policy)]) {
                pulls.begin(image, runner.clone().pull_early(image.clone(), policy));
            }
        }
    }

    async fn pull_early(self: Arc<Self>, image: String, pull_policy: PullPolicy) -> early_pulls::Outcome {
        let images = &self.runtime.images;
        if !images.will_pull(&image, pull_policy).await {
            return None;
        }
        let pull = async {
            let sandbox = sandbox::build_for_pull(&self.runtime.generator, &self.pod).await.ok()?;
            let request = ImageRequest {
                pod: &self.pod,
                image: &image,
                pull_policy,
                sandbox: &sandbox,
                secrets: &self.objects,
                events: &self.events,
                early_pulls: &self.early_pulls,
                backing_off_from: None,
            };
            images.pull_early(request).await
        };
        // Most images are present, and their tasks need no room for this.
        Box::pin(pull).await
    }
}
