//! Why the proxier does not run, or cannot answer a question.

use std::net::SocketAddr;
use std::sync::Arc;

use http::StatusCode;
use keelet_config::installed_file;
use keelet_model::document;

use super::model::NamespacedName;
use crate::client;

/// How messages name the ConfigMap in which kubeadm keeps the KubeProxyConfiguration.
pub const KUBEADM_CONFIG_MAP: &str = "the ConfigMap kube-system/kube-proxy";
/// The key of the configuration in that ConfigMap.
pub const KUBEADM_KEY: &str = "config.conf";

/// A failed request to the API server. If it was forbidden, the text says how to grant the permission.
#[derive(Debug, thiserror::Error)]
#[error("{}{}", .0, self.remedy())]
pub struct ApiError(pub client::Error);

impl ApiError {
    pub fn is_forbidden(&self) -> bool {
        self.0.is(StatusCode::FORBIDDEN)
    }

    fn remedy(&self) -> String {
        if self.is_forbidden() {
            format!("; to let nodes do this, apply {}", installed_file("proxy-rbac.yaml"))
        } else {
            String::new()
        }
    }
}

/// Why kubeadm's configuration cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum KubeadmConfigError {
    #[error("{KUBEADM_CONFIG_MAP}: {0}")]
    Api(#[from] ApiError),
    #[error("{KUBEADM_CONFIG_MAP}: it has no key {KUBEADM_KEY}")]
    MissingKey,
    #[error("{KUBEADM_CONFIG_MAP}: {KUBEADM_KEY}: {0}")]
    Invalid(#[from] document::Error),
}

/// Why the proxier could not start, or has stopped.
#[derive(Debug, thiserror::Error)]
pub enum RunError {
    #[error(transparent)]
    KubeadmConfig(#[from] KubeadmConfigError),
    #[error("clientConnection.kubeconfig: {0}")]
    Kubeconfig(keelet_config::Error),
    #[error("it needs clientConnection.kubeconfig or --kubeconfig")]
    NoCredentials,
    #[error("one of its tasks ended")]
    TaskEnded,
    #[error("one of its tasks panicked")]
    TaskPanicked,
}

/// What the proxier is doing instead of running.
#[derive(Clone, Debug, thiserror::Error)]
pub enum NotRunning {
    #[error("it is off, without --proxy-config")]
    Disabled,
    #[error("it is reading its configuration")]
    ReadingConfig,
    #[error("another proxier holds {0}")]
    WaitingForHealthPort(SocketAddr),
    #[error(transparent)]
    Failed(Arc<RunError>),
}

/// Why there is no explanation of a Service.
#[derive(Debug, thiserror::Error)]
pub enum ExplainError {
    #[error("the proxier does not run: {0}")]
    NotRunning(#[from] NotRunning),
    #[error("the proxier is starting again")]
    Restarting,
    #[error("the proxier has written nothing, because it waits for the API server's lists")]
    WaitingForLists,
    #[error(
        "the Service {0} is not routed: it does not exist, has no cluster IP, is another proxier's, or is malformed"
    )]
    NotRouted(NamespacedName),
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_forbidden_request_names_the_rbac_manifest() {
        let text = |code| {
            KubeadmConfigError::from(ApiError(client::Error::Refused { code, message: "no".into() })).to_string()
        };
        assert_eq!(text(StatusCode::NOT_FOUND), "the ConfigMap kube-system/kube-proxy: no");
        assert_eq!(
            text(StatusCode::FORBIDDEN),
            "the ConfigMap kube-system/kube-proxy: no; to let nodes do this, apply /usr/share/keelet/proxy-rbac.yaml"
        );
    }
}
