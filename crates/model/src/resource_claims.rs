//! The ResourceClaims of dynamic resource allocation, and which of them a pod and its containers use.

use crate::{Container, ContainerResourceClaim, Pod, PodResourceClaim};

/// A ResourceClaim that a pod needs.
#[derive(Debug, PartialEq)]
pub struct NeededClaim<'a> {
    pub name: &'a str,
    /// A claim that was made from a template belongs to one pod, and another object of its name is not meant.
    pub must_be_owned: bool,
}

/// The part of a ResourceClaim that one container gets.
#[derive(Debug, PartialEq)]
pub struct ClaimUse<'a> {
    pub claim_name: &'a str,
    pub request: &'a str,
    /// This is `None` if the claim stands in for an extended resource.
    pub entry: Option<&'a ContainerResourceClaim>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("the ResourceClaim for {0:?} has not been made from its template yet")]
pub struct ClaimNotGenerated(String);

impl Pod {
    pub fn uses_resource_claims(&self) -> bool {
        !self.spec.resource_claims.is_empty() || self.status.extended_resource_claim_status.is_some()
    }

    /// Returns all claims of the pod, also those that no container uses.
    pub fn needed_claims(&self) -> Result<Vec<NeededClaim<'_>>, ClaimNotGenerated> {
        let mut needed = Vec::new();
        for entry in &self.spec.resource_claims {
            let must_be_owned = entry.resource_claim_template_name.is_some();
            needed.extend(self.claim_name(entry)?.map(|name| NeededClaim { name, must_be_owned }));
        }
        let extended = self.status.extended_resource_claim_status.iter();
        needed.extend(extended.map(|status| NeededClaim { name: &status.resource_claim_name, must_be_owned: false }));
        Ok(needed)
    }

    pub fn claims_of<'a>(&'a self, container: &'a Container) -> Vec<ClaimUse<'a>> {
        let of_entry = |entry: &'a ContainerResourceClaim| {
            let of_pod = self.spec.resource_claims.iter().find(|of_pod| of_pod.name == entry.name)?;
            Some(ClaimUse { claim_name: self.claim_name(of_pod).ok()??, request: &entry.request, entry: Some(entry) })
        };
        let mut uses: Vec<ClaimUse> = container.resources.claims.iter().filter_map(of_entry).collect();
        if let Some(status) = &self.status.extended_resource_claim_status {
            let mappings = status.request_mappings.iter().filter(|mapping| mapping.container_name == container.name);
            uses.extend(mappings.map(|mapping| ClaimUse {
                claim_name: &status.resource_claim_name,
                request: &mapping.request_name,
                entry: None,
            }));
        }
        uses
    }

    /// Whether the scheduler has met the pod's requests for this extended resource with a claim, so that no device
    /// plugin serves them.
    pub fn has_claim_for(&self, resource: &str) -> bool {
        let mut mappings =
            self.status.extended_resource_claim_status.iter().flat_map(|status| &status.request_mappings);
        mappings.any(|mapping| mapping.resource_name == resource)
    }

    /// Returns `None` if the control plane has found that the template needs no claim.
    fn claim_name<'a>(&'a self, entry: &'a PodResourceClaim) -> Result<Option<&'a str>, ClaimNotGenerated> {
        if let Some(name) = &entry.resource_claim_name {
            return Ok(Some(name));
        }
        let status = self.status.resource_claim_statuses.iter().flatten().find(|status| status.name == entry.name);
        Ok(status.ok_or_else(|| ClaimNotGenerated(entry.name.clone()))?.resource_claim_name.as_deref())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn claims_are_found_by_name_by_template_and_by_extended_resource() {
        let mut pod = Pod::sample(
            "resourceClaims: [{name: a, resourceClaimName: shared}, {name: b, resourceClaimTemplateName: t}, \
             {name: c, resourceClaimTemplateName: t}]\n\
             containers: [{name: main, resources: {claims: [{name: b, request: gpu}, {name: c}]}}]",
        );
        assert_eq!(pod.needed_claims(), Err(ClaimNotGenerated("b".into())));
        let mapping =
            |container| json!({"containerName": container, "resourceName": "a.example/r", "requestName": container});
        pod.status = serde_json::from_value(json!({
            "resourceClaimStatuses": [{"name": "b", "resourceClaimName": "made"}, {"name": "c"}],
            "extendedResourceClaimStatus": {"resourceClaimName": "extended", "requestMappings": [mapping("main"), mapping("other")]},
        }))
        .unwrap();
        let needed: Vec<_> = pod.needed_claims().unwrap().iter().map(|one| (one.name, one.must_be_owned)).collect();
        assert_eq!(needed, [("shared", false), ("made", true), ("extended", false)]);
        let used: Vec<_> =
            pod.claims_of(&pod.spec.containers[0]).iter().map(|one| (one.claim_name, one.request)).collect();
        assert_eq!(used, [("made", "gpu"), ("extended", "main")]);
        assert!(pod.has_claim_for("a.example/r") && !pod.has_claim_for("a.example/other"));
    }
}
