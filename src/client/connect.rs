//! Builds an [`ApiClient`] from a kubeconfig.
//!
//! This is apart from the client itself, because the certificate manager that it starts needs a client of its own.

use std::path::Path;

use keelet_config::{Config, Error};

use super::ApiClient;
use super::credentials::{CertificateFiles, connect};
use crate::flow_control::RateLimiter;

impl ApiClient {
    /// Uses the credentials that the kubeconfig holds or points to. Without a kubeconfig, the client is standalone.
    pub async fn new(kubeconfig: Option<&Path>, rate_limiter: RateLimiter) -> Result<Self, Error> {
        let connection = kubeconfig.map(|path| connect(CertificateFiles::from_kubeconfig(path))).transpose()?;
        Ok(Self::from_connection(connection, rate_limiter))
    }

    /// Authenticates as the node, which may request and rotate its own client certificate.
    pub fn for_node(config: &Config) -> Result<Self, Error> {
        let rate_limiter = RateLimiter::new(config.kubelet.kube_api_qps, config.kubelet.kube_api_burst);
        let connection = CertificateFiles::for_node(config).map(connect).transpose()?;
        let mut client = Self::from_connection(connection, rate_limiter);
        client.release = config.release();
        Ok(client)
    }
}
