//! Finds, for `keelet doctor`, the pods that run a private image without a pull secret of their own.

use std::sync::Arc;

use keelet_config::{KubeletConfig, VerificationPolicy};
use keelet_model::{Pod, PullPolicy};

use super::keyring::Keyring;
use super::reference::ImageReference;
use crate::client::objects::ObjectCache;

/// An image that a pod uses without a pull secret, while another pod has one for its repository.
pub struct ImageWithoutSecret {
    pub pod: Arc<Pod>,
    pub image: String,
    pub pod_with_secret: Arc<Pod>,
}

/// Returns the images that these pods may no longer be allowed to use once credentials are verified.
pub async fn images_without_secret(
    pods: &[Arc<Pod>],
    objects: &ObjectCache,
    config: &KubeletConfig,
) -> Vec<ImageWithoutSecret> {
    if matches!(config.image_verification_policy(), None | Some(VerificationPolicy::NeverVerify)) {
        return Vec::new();
    }
    let mut with_secret = Vec::new();
    let mut without_secret = Vec::new();
    for pod in pods {
        let (keyring, _) = Keyring::of_pod(pod, &objects.reader(&pod.meta.namespace)).await;
        for (_, container) in pod.containers() {
            let Ok(ImageReference { repository, .. }) = ImageReference::parse(&container.image) else { continue };
            if !keyring.lookup(&repository).is_empty() {
                with_secret.push((repository, pod));
            } else if container.image_pull_policy != PullPolicy::Always && !config.is_allowlisted_image(&repository) {
                without_secret.push((repository, pod, &container.image));
            }
        }
    }
    let found = without_secret.into_iter().filter_map(|(repository, pod, image)| {
        let (_, pod_with_secret) = with_secret.iter().find(|(other, _)| *other == repository)?;
        Some(ImageWithoutSecret {
            pod: pod.clone(),
            image: image.clone(),
            pod_with_secret: Arc::clone(pod_with_secret),
        })
    });
    found.collect()
}
