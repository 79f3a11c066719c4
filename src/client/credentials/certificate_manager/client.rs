//! Manages the client certificate: reloads it from disk, requests it by TLS bootstrapping, and rotates it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use jiff::Timestamp;
use keelet_config::Error;
use keelet_host::blocking;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::client_files::{CertificateFiles, CsrSettings};
use super::csr::Purpose;
use super::{csr, metrics};
use crate::client::ApiClient;
use crate::client::connection::Connection;
use crate::client::credentials::{CredentialProvider, Identity};
use crate::flow_control::RateLimiter;
use crate::problems::Problem;
use crate::supervisor;
use crate::watch_channel::send_if_different;

/// How often the files are read again, for a certificate that someone else has renewed.
const RELOAD_PERIOD: Duration = Duration::from_secs(10);

/// Why the node could not get a new client certificate.
#[derive(Debug, thiserror::Error)]
enum RenewalError {
    #[error(transparent)]
    Request(#[from] csr::Error),
    #[error(transparent)]
    InvalidBootstrapKubeconfig(#[from] Error),
    #[error(transparent)]
    SaveKubeconfig(#[from] io::Error),
    #[error("{0}; put a kubeconfig with a token at --bootstrap-kubeconfig")]
    UnusableCertificate(Error),
    #[error("the node's has expired; put a kubeconfig with a token at --bootstrap-kubeconfig")]
    Expired,
    #[error("the certificate expired before its successor was approved")]
    ExpiredBeforeApproval,
}

/// Makes a connection, and starts the task that manages its certificate. It does not wait for a certificate, so that
/// static pods need no API server.
pub fn connect(files: CertificateFiles) -> Result<Arc<Connection>, Error> {
    let kubeconfig = files.effective_kubeconfig()?;
    let is_inline_copy = files.store_inline_certificate(&kubeconfig)?;
    let certificate = watch::Sender::new(files.best_certificate());
    let connection = Connection::new(&kubeconfig, CredentialProvider::new(&kubeconfig, certificate.subscribe()))?;
    let has_certificate = kubeconfig.user.has_certificate();
    let api = files
        .csr_settings
        .as_ref()
        .filter(|csr_settings| csr_settings.is_rotation_enabled || has_certificate)
        .map(|_| unthrottled(connection.clone()));
    let manager = ClientCertificateManager { files: Arc::new(files), certificate, needs_certificate: has_certificate };
    supervisor::spawn("client certificate", async move {
        let renewal = api
            .zip(manager.files.csr_settings.as_ref())
            .map(|(api, csr_settings)| manager.renew(api, csr_settings, is_inline_copy));
        tokio::join!(manager.reload_periodically(), OptionFuture::from(renewal));
    });
    Ok(connection)
}

fn unthrottled(connection: Arc<Connection>) -> ApiClient {
    ApiClient::from_connection(Some(connection), RateLimiter::new(0, 0))
}

struct ClientCertificateManager {
    files: Arc<CertificateFiles>,
    certificate: watch::Sender<Option<Identity>>,
    /// This is false if the kubeconfig has a token or a plugin, with which a request for a certificate can
    /// authenticate.
    needs_certificate: bool,
}

impl ClientCertificateManager {
    async fn reload_periodically(&self) {
        while !self.certificate.is_closed() {
            sleep(RELOAD_PERIOD).await;
            self.reload().await;
        }
    }

    /// Files that are broken, or only half replaced, leave the last certificate in use.
    async fn reload(&self) {
        let files = self.files.clone();
        if let Some(found) = blocking(move || files.best_certificate()).await {
            send_if_different(&self.certificate, Some(found));
        }
    }

    /// Requests a certificate whenever one is due. Like upstream, it replaces a copy of the kubeconfig's inline
    /// certificate at once.
    async fn renew(&self, api: ApiClient, csr_settings: &CsrSettings, mut is_inline_copy: bool) {
        let counter_name = "kubelet_certificate_manager_client_expiration_renew_errors";
        let failures = metrics::register_expiry("client", counter_name, self.certificate.subscribe());
        let jitter = fastrand::f64();
        let mut back_off = csr::BACK_OFF;
        loop {
            let current = self.certificate.borrow().clone();
            let now = Timestamp::now();
            let time_left = current.as_ref().and_then(|current| current.time_left(now));
            let wait = match &current {
                Some(current) if csr_settings.is_rotation_enabled => current.time_until_renewal(jitter, now),
                _ => time_left.unwrap_or_default(),
            };
            if !is_inline_copy && !wait.is_zero() {
                Problem::CertificateNotIssued.clear("the client certificate");
                back_off.reset();
                sleep(wait.min(RELOAD_PERIOD)).await;
                continue;
            }
            let outcome = match time_left {
                Some(time_left) => csr_settings.rotate(&api, time_left).await,
                None => self.bootstrap(&api, csr_settings).await,
            };
            match outcome {
                Ok(()) => is_inline_copy = false,
                Err(error) => {
                    Problem::CertificateNotIssued.report("the client certificate", error);
                    failures.inc();
                }
            }
            self.reload().await;
            // The wait also follows a success, in case the signer's certificates are due as soon as they are issued.
            back_off.wait().await;
        }
    }

    /// Gets a certificate while the node has no valid one. The bootstrap kubeconfig is read each time, because the
    /// operator may have put a fresh token there.
    async fn bootstrap(&self, node_api: &ApiClient, csr_settings: &CsrSettings) -> Result<(), RenewalError> {
        let files = self.files.clone();
        match blocking(move || files.bootstrap_kubeconfig()).await? {
            Some(bootstrap) => {
                let credentials = CredentialProvider::new(&bootstrap, watch::channel(bootstrap.identity()?).1);
                csr_settings.request(&unthrottled(Connection::new(&bootstrap, credentials)?)).await?;
                let node_kubeconfig =
                    bootstrap.for_certificate(&self.files.kubeconfig, &csr_settings.store.current_path());
                Ok(blocking(move || node_kubeconfig.save()).await?)
            }
            None if self.needs_certificate => {
                let files = self.files.clone();
                let error = blocking(move || files.configured_certificate().err()).await;
                Err(error.map_or(RenewalError::Expired, RenewalError::UnusableCertificate))
            }
            None => csr_settings.request(node_api).await,
        }
    }
}

impl CsrSettings {
    async fn request(&self, api: &ApiClient) -> Result<(), RenewalError> {
        csr::issue(api, &self.node_name, Purpose::Client, &self.store).await?;
        Ok(())
    }

    async fn rotate(&self, api: &ApiClient, time_left: Duration) -> Result<(), RenewalError> {
        let outcome = timeout(time_left, self.request(api)).await;
        outcome.map_err(|_| RenewalError::ExpiredBeforeApproval)?
    }
}
