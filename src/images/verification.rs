//! Whether a pod may use an image that is already on the node, or has to pull it with credentials of its own.

use keelet_config::{KubeletConfig, VerificationPolicy};
use keelet_model::Pod;

use super::credential_providers::CredentialProviders;
use super::pull_manager::{Error, PullManager};
use super::pull_records::{CredentialSource, PullCredentials};
use super::reference::ImageReference;
use super::request::ImageRequest;
use crate::metrics::Counter;
use crate::runtime::{Runtime, cri};

static CHECKS: Counter = Counter::new(
    "kubelet_imagemanager_image_mustpull_checks_total",
    "Checks of whether a pod may use an image that is on the node",
    &["result"],
);

enum Access {
    AllowedByPolicy,
    AllowedByRecord,
    MustAuthenticate,
}

/// Applies `imagePullCredentialsVerificationPolicy`.
pub struct Verifier<'a> {
    pub config: &'a KubeletConfig,
    pub runtime: &'a Runtime,
    pub providers: &'a CredentialProviders,
    pub pull_manager: &'a PullManager,
}

impl Verifier<'_> {
    /// Whether the pod may use `image` without pulling it again.
    pub async fn may_use(
        &self,
        request: &ImageRequest<'_>,
        reference: &ImageReference,
        image: &cri::Image,
    ) -> Result<bool, Error> {
        let access = self.access(request, &reference.repository, image).await;
        let result = match access {
            Ok(Access::AllowedByPolicy) => "credentialPolicyAllowed",
            Ok(Access::AllowedByRecord) => "credentialRecordFound",
            Ok(Access::MustAuthenticate) => "mustAuthenticate",
            Err(_) => "error",
        };
        CHECKS.with(&[result]).inc();
        Ok(!matches!(access?, Access::MustAuthenticate))
    }

    async fn access(&self, request: &ImageRequest<'_>, repository: &str, image: &cri::Image) -> Result<Access, Error> {
        let config = self.config;
        if is_exempt(config, image) {
            return Ok(Access::AllowedByPolicy);
        }
        let Some(mut record) = self.pull_manager.record_of(&image.id).await? else {
            let is_trusted = config.image_verification_policy() == Some(VerificationPolicy::NeverVerifyPreloadedImages);
            return Ok(if is_trusted { Access::AllowedByPolicy } else { Access::MustAuthenticate });
        };
        let known = record.credential_mapping.remove(repository).unwrap_or_default();
        if known.allows(&CredentialSource::Node) || self.has_container_of(request.pod, image).await? {
            return Ok(Access::AllowedByRecord);
        }
        let Some(source) = self.matching_credentials(request, repository, &known).await else {
            return Ok(Access::MustAuthenticate);
        };
        // A Secret matches by its name or by its credentials. Recording both keeps it valid when one of them changes.
        self.pull_manager.record_credentials(&image.id, repository, source).await.unwrap_or_else(|error| {
            tracing::warn!(pod = %request.pod, %error, "cannot add a pod's credentials to an image's record");
        });
        Ok(Access::AllowedByRecord)
    }

    /// A pod that already has a container of the image gains no access by starting another. So its containers can
    /// restart after its Secret was deleted, or while the API server is unreachable.
    async fn has_container_of(&self, pod: &Pod, image: &cri::Image) -> Result<bool, Error> {
        let containers = self.runtime.list_containers(Some(&pod.meta.uid)).await?;
        let is_image = |name: &String| *name == image.id || image.repo_digests.contains(name);
        Ok(containers.iter().any(|container| is_image(&container.image_ref) || is_image(&container.image_id)))
    }

    async fn matching_credentials(
        &self,
        request: &ImageRequest<'_>,
        repository: &str,
        known: &PullCredentials,
    ) -> Option<CredentialSource> {
        let mut candidates = request.pull_secrets().await.lookup(repository);
        if known.has_service_accounts() && !candidates.iter().any(|candidate| known.allows(&candidate.source)) {
            candidates = self.providers.credentials(request.pod, repository).await;
        }
        candidates.into_iter().map(|candidate| candidate.source).find(|source| known.allows(source))
    }
}

/// The allowlist is matched against the image's own names, since a pod can also name an image by its id.
fn is_exempt(config: &KubeletConfig, image: &cri::Image) -> bool {
    match config.image_verification_policy() {
        None | Some(VerificationPolicy::NeverVerify) => true,
        Some(VerificationPolicy::NeverVerifyAllowlistedImages) => {
            let mut names =
                image.repo_tags.iter().chain(&image.repo_digests).filter_map(|name| ImageReference::parse(name).ok());
            names.any(|name| config.is_allowlisted_image(&name.repository))
        }
        Some(VerificationPolicy::NeverVerifyPreloadedImages | VerificationPolicy::AlwaysVerify) => false,
    }
}
