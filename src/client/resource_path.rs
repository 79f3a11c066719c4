//! The URL paths of API resources, derived from their `k8s_openapi` types.
//!
//! Only the types' constants are used, so none of their parsers ends up in the binary.

use k8s_openapi::{ClusterResourceScope, NamespaceResourceScope, Resource};

/// All objects of a kind, across all namespaces if the kind has them.
pub fn collection<R: Resource>() -> String {
    format!("{}/{}", api_root(R::API_VERSION), R::URL_PATH_SEGMENT)
}

/// One object of a cluster-scoped kind.
pub fn object<R: Resource<Scope = ClusterResourceScope>>(name: &str) -> String {
    format!("{}/{name}", collection::<R>())
}

/// All objects of a kind in one namespace.
pub fn namespaced_collection<R: Resource<Scope = NamespaceResourceScope>>(namespace: &str) -> String {
    format!("{}/namespaces/{namespace}/{}", api_root(R::API_VERSION), R::URL_PATH_SEGMENT)
}

/// One object of a namespaced kind.
pub fn namespaced_object<R: Resource<Scope = NamespaceResourceScope>>(namespace: &str, name: &str) -> String {
    format!("{}/{name}", namespaced_collection::<R>(namespace))
}

/// The core group, whose `apiVersion` names no group, is served under `/api`. All others are under `/apis`.
fn api_root(api_version: &str) -> String {
    let prefix = if api_version.contains('/') { "apis" } else { "api" };
    format!("/{prefix}/{api_version}")
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
    use k8s_openapi::api::coordination::v1::Lease;
    use k8s_openapi::api::core::v1::{ConfigMap, Node, Service};

    use super::*;

    #[test]
    fn paths_follow_the_group_and_the_scope() {
        assert_eq!(collection::<Service>(), "/api/v1/services");
        assert_eq!(
            collection::<CertificateSigningRequest>(),
            "/apis/certificates.k8s.io/v1/certificatesigningrequests"
        );
        assert_eq!(object::<Node>("n"), "/api/v1/nodes/n");
        assert_eq!(namespaced_collection::<ConfigMap>("a"), "/api/v1/namespaces/a/configmaps");
        assert_eq!(namespaced_object::<Lease>("a", "n"), "/apis/coordination.k8s.io/v1/namespaces/a/leases/n");
    }
}
