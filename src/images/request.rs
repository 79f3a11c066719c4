//! A container's request for an image: its own, or a volume's.

use keelet_model::{Pod, PullPolicy};

use super::early_pulls::EarlyPulls;
use super::keyring::Keyring;
use crate::client::events::EventRecorder;
use crate::client::objects::Reader;
use crate::runtime::cri;

/// An image that is needed, and what a pull uses of its pod.
#[derive(Clone, Copy)]
pub struct ImageRequest<'a> {
    pub pod: &'a Pod,
    pub image: &'a String,
    pub pull_policy: PullPolicy,
    pub sandbox: &'a cri::PodSandboxConfig,
    pub secrets: &'a Reader,
    pub events: &'a EventRecorder,
    pub early_pulls: &'a EarlyPulls,
    /// Why the last pull failed. It is set for as long as the next pull has to wait.
    pub backing_off_from: Option<&'a str>,
}

impl ImageRequest<'_> {
    /// Names an image to the runtime, which gets the pod's annotations with it.
    pub fn image_spec(&self, image: String) -> cri::ImageSpec {
        cri::ImageSpec { image, annotations: self.pod.meta.annotations.clone(), ..Default::default() }
    }

    /// The credentials in the pod's pull secrets. A Secret that cannot be used gets an event.
    pub(super) async fn pull_secrets(&self) -> Keyring {
        let (keyring, problems) = Keyring::of_pod(self.pod, self.secrets).await;
        for (name, problem) in problems {
            let message = format!("Unable to use the image pull secret {name} ({problem}); the pull may not succeed.");
            self.events.warning("FailedToRetrieveImagePullSecret", message);
        }
        keyring
    }
}
