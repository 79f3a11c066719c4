//! Whether a pod may use an image that is already on the node, or has to pull it with credentials of its own.

use std::sync::{Arc, LazyLock};

use keelet_config::{KubeletConfig, VerificationPolicy};
use keelet_model::{Pod, PullPolicy};
use prometheus::IntCounterVec;

use super::keyring::Keyring;
use super::pull_manager::Error;
use super::records::{CredentialSource, PullCredentials};
use super::reference::Reference;
use super::{Images, Request};
use crate::client::objects::ObjectCache;
use crate::metrics;
use crate::runtime::wire;

static CHECKS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "Checks of whether a pod may use an image that is on the node";
    metrics::counter("kubelet_imagemanager_image_mustpull_checks_total", help, &["result"])
});

enum Access {
    AllowedByPolicy,
    AllowedByRecord,
    MustAuthenticate,
}

impl Images {
    pub(super) async fn may_use(
        &self,
        request: &Request<'_>,
        reference: &Reference,
        image: &wire::Image,
    ) -> Result<bool, Error> {
        let access = self.access(request, &reference.repository, image).await;
        let result = match access {
            Ok(Access::AllowedByPolicy) => "credentialPolicyAllowed",
            Ok(Access::AllowedByRecord) => "credentialRecordFound",
            Ok(Access::MustAuthenticate) => "mustAuthenticate",
            Err(_) => "error",
        };
        CHECKS.with_label_values(&[result]).inc();
        Ok(!matches!(access?, Access::MustAuthenticate))
    }

    async fn access(&self, request: &Request<'_>, repository: &str, image: &wire::Image) -> Result<Access, Error> {
        let config = &self.config.kubelet;
        if is_exempt(config, image) {
            return Ok(Access::AllowedByPolicy);
        }
        let Some(mut record) = self.pull_manager.record_of(&image.id).await? else {
            let is_trusted = config.image_verification_policy() == Some(VerificationPolicy::NeverVerifyPreloadedImages);
            return Ok(if is_trusted { Access::AllowedByPolicy } else { Access::MustAuthenticate });
        };
        let known = record.credential_mapping.remove(repository).unwrap_or_default();
        if known.admits(&CredentialSource::Node) || self.has_run(request.pod, image).await? {
            return Ok(Access::AllowedByRecord);
        }
        let Some(source) = self.matching_credentials(request, repository, &known).await else {
            return Ok(Access::MustAuthenticate);
        };
        // A copy of the Secret, or its new login, then stays valid when the other of the two changes.
        self.pull_manager.add(&image.id, repository, source).await.unwrap_or_else(|error| {
            tracing::warn!(pod = %request.pod, %error, "cannot add a pod's credentials to an image's record");
        });
        Ok(Access::AllowedByRecord)
    }

    /// A pod that has a container of the image learns nothing from another. So its containers can restart after its
    /// Secret was deleted, or while the API server is away.
    async fn has_run(&self, pod: &Pod, image: &wire::Image) -> Result<bool, Error> {
        let containers = self.runtime.list_containers(Some(&pod.meta.uid)).await?;
        let is_image = |name: &String| *name == image.id || image.repo_digests.contains(name);
        Ok(containers.iter().any(|container| is_image(&container.image_ref) || is_image(&container.image_id)))
    }

    async fn matching_credentials(
        &self,
        request: &Request<'_>,
        repository: &str,
        known: &PullCredentials,
    ) -> Option<CredentialSource> {
        let mut logins = self.secrets_of(request).await.lookup(repository);
        if known.has_service_accounts() && !logins.iter().any(|login| known.admits(&login.source)) {
            logins = self.providers.credentials(request.pod, repository).await;
        }
        logins.into_iter().map(|login| login.source).find(|source| known.admits(source))
    }
}

/// The allowlist is held against the image's own names, since a pod can also name an image by its id.
fn is_exempt(config: &KubeletConfig, image: &wire::Image) -> bool {
    match config.image_verification_policy() {
        None | Some(VerificationPolicy::NeverVerify) => true,
        Some(VerificationPolicy::NeverVerifyAllowlistedImages) => {
            let mut names =
                image.repo_tags.iter().chain(&image.repo_digests).filter_map(|name| Reference::parse(name).ok());
            names.any(|name| config.is_allowlisted_image(&name.repository))
        }
        Some(VerificationPolicy::NeverVerifyPreloadedImages | VerificationPolicy::AlwaysVerify) => false,
    }
}

/// An image that a pod takes from the node without a pull secret, while another pod has one for its repository.
pub struct BorrowedImage {
    pub pod: Arc<Pod>,
    pub image: String,
    pub lender: Arc<Pod>,
}

/// The images of these pods that verification may take away from them.
pub async fn borrowed_images(pods: &[Arc<Pod>], objects: &ObjectCache, config: &KubeletConfig) -> Vec<BorrowedImage> {
    if matches!(config.image_verification_policy(), None | Some(VerificationPolicy::NeverVerify)) {
        return Vec::new();
    }
    let mut with_secret = Vec::new();
    let mut without_secret = Vec::new();
    for pod in pods {
        let (keyring, _) = Keyring::of_pod(pod, &objects.reader(&pod.meta.namespace)).await;
        for (_, container) in pod.containers() {
            let Ok(Reference { repository, .. }) = Reference::parse(&container.image) else { continue };
            if !keyring.lookup(&repository).is_empty() {
                with_secret.push((repository, pod));
            } else if container.image_pull_policy != PullPolicy::Always && !config.is_allowlisted_image(&repository) {
                without_secret.push((repository, pod, &container.image));
            }
        }
    }
    let borrowed = without_secret.into_iter().filter_map(|(repository, pod, image)| {
        let (_, lender) = with_secret.iter().find(|(other, _)| *other == repository)?;
        Some(BorrowedImage { pod: pod.clone(), image: image.clone(), lender: Arc::clone(lender) })
    });
    borrowed.collect()
}
