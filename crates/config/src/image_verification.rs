//! The settings that say when a pod has to prove that it may use an image which is already on the node.

use crate::{KubeletConfig, VerificationPolicy};

const GATE: &str = "KubeletEnsureSecretPulledImages";

impl KubeletConfig {
    /// Returns `None` if the feature gate is turned off. The gate is on by default, as in Kubernetes 1.35.
    pub fn image_verification_policy(&self) -> Option<VerificationPolicy> {
        let policy = self.image_pull_credentials_verification_policy;
        let is_on = self.feature_gates.get(GATE) != Some(&false);
        is_on.then_some(policy.unwrap_or(VerificationPolicy::NeverVerifyPreloadedImages))
    }

    /// Whether the allowlist covers a repository, which has to include its registry: `docker.io/library/busybox`.
    pub fn is_allowlisted_image(&self, repository: &str) -> bool {
        self.preloaded_images_verification_allowlist.iter().any(|pattern| match pattern.strip_suffix('*') {
            Some(prefix) => repository.starts_with(prefix),
            None => repository == pattern,
        })
    }
}

/// Returns the first of these settings that is invalid, with the reason.
pub(super) fn first_invalid_field(config: &KubeletConfig) -> Option<(&'static str, String)> {
    let policy = config.image_verification_policy();
    let allowlist = &config.preloaded_images_verification_allowlist;
    if policy.is_none() && config.image_pull_credentials_verification_policy.is_some() {
        return Some(("imagePullCredentialsVerificationPolicy", format!("needs the feature gate {GATE}")));
    }
    let problem = if !allowlist.is_empty() && policy != Some(VerificationPolicy::NeverVerifyAllowlistedImages) {
        "needs imagePullCredentialsVerificationPolicy: NeverVerifyAllowlistedImages".into()
    } else {
        let pattern = allowlist.iter().find(|pattern| !is_allowlist_pattern(pattern))?;
        format!("{pattern:?} must be registry/repository, with no tag or digest, or a prefix that ends in /*")
    };
    Some(("preloadedImagesVerificationAllowlist", problem))
}

fn is_allowlist_pattern(pattern: &str) -> bool {
    let is_plain = |text: &str| !text.is_empty() && !text.contains(|c: char| c.is_whitespace() || "*@".contains(c));
    match (pattern.strip_suffix("/*"), pattern.split_once('/')) {
        (Some(prefix), _) => is_plain(prefix),
        (None, Some((registry, path))) => {
            let has_registry = registry == "localhost" || registry.contains(['.', ':']);
            has_registry && is_plain(registry) && is_plain(path) && !path.contains(':')
        }
        (None, None) => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(text: &str) -> KubeletConfig {
        serde_json::from_value(keelet_model::document::parse(text.as_bytes()).unwrap()).unwrap()
    }

    fn allowing(patterns: &str) -> KubeletConfig {
        let policy = "imagePullCredentialsVerificationPolicy: NeverVerifyAllowlistedImages";
        config(&format!("{{{policy}, preloadedImagesVerificationAllowlist: [{patterns}]}}"))
    }

    #[test]
    fn pulled_images_are_guarded_unless_the_gate_is_off() {
        let policy = KubeletConfig::default().image_verification_policy();
        assert_eq!(policy, Some(VerificationPolicy::NeverVerifyPreloadedImages));
        let off = format!("featureGates: {{{GATE}: false}}");
        assert_eq!(config(&off).image_verification_policy(), None);
        assert!(
            first_invalid_field(&config(&format!("{off}\nimagePullCredentialsVerificationPolicy: AlwaysVerify")))
                .is_some()
        );
        assert!(first_invalid_field(&config("preloadedImagesVerificationAllowlist: [a.example/b]")).is_some());
    }

    #[test]
    fn the_allowlist_takes_repositories_and_prefixes() {
        let config = allowing("'localhost:5000/one', 'a.example/team/*'");
        assert_eq!(first_invalid_field(&config), None);
        let repositories = ["localhost:5000/one", "localhost:5000/one2", "a.example/team/x/y", "a.example/teams/x"];
        assert_eq!(repositories.map(|name| config.is_allowlisted_image(name)), [true, false, true, false]);
        for bad in ["*", "/*", "a.example/b*", "*.example/*", "a.example/b:1", "busybox", "me/app", " a.example/b"] {
            assert!(first_invalid_field(&allowing(&format!("'{bad}'"))).is_some(), "{bad}");
        }
    }
}
