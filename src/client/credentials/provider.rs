//! Provides the credential for each request, from a certificate, a token, a token file, a password or an exec plugin.

use std::io;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use jiff::{SignedDuration, Timestamp};
use keelet_host::{IoContext, blocking};
use keelet_model::document;
use tokio::sync::{Mutex, watch};

use super::credential::{Credential, authorization};
use super::{Identity, Kubeconfig};
use crate::supervisor;

/// A token file is read again after this long, because someone else may rotate it.
const TOKEN_FILE_PERIOD: SignedDuration = SignedDuration::from_secs(60);

/// The source of one connection's credentials.
pub struct CredentialProvider {
    kubeconfig: Arc<Kubeconfig>,
    certificate: watch::Receiver<Option<Identity>>,
    /// The last credential from the token, the token file or the plugin. The lock makes concurrent requests share one
    /// run of the plugin.
    cached: Arc<Mutex<Option<Credential>>>,
}

impl CredentialProvider {
    pub(super) fn new(kubeconfig: &Kubeconfig, certificate: watch::Receiver<Option<Identity>>) -> Self {
        Self { kubeconfig: Arc::new(kubeconfig.clone()), certificate, cached: Arc::default() }
    }

    pub async fn current(&self) -> io::Result<Credential> {
        let user = &self.kubeconfig.user;
        let mut certificate = self.certificate.clone();
        if user.has_certificate() {
            // While the node bootstraps, requests wait for its certificate. Anonymous ones would be refused for good.
            drop(certificate.wait_for(Option::is_some).await);
        }
        let identity = certificate.borrow().clone();
        if identity.is_some() && user.token.is_none() && user.token_file.is_none() {
            return Ok(Credential { identity, ..Credential::default() });
        }
        let mut cached = self.cached.clone().lock_owned().await;
        let kubeconfig = self.kubeconfig.clone();
        let is_fresh = |known: &Credential| known.expiry.is_none_or(|expiry| Timestamp::now() < expiry);
        let credential = match cached.clone().filter(is_fresh) {
            Some(known) => known,
            // This is a task of its own, because a plugin may run past the timeout of the request that started it.
            None => supervisor::spawn_isolated("credential plugin", async move {
                let credential = load_credential(&kubeconfig).await?;
                *cached = Some(credential.clone());
                io::Result::Ok(credential)
            })
            .await?
            .ok_or_else(|| io::Error::other("the credential plugin's task panicked"))??,
        };
        Ok(Credential { identity: identity.or(credential.identity), ..credential })
    }

    /// The API server did not accept `rejected`, so the next request asks the token file or the plugin again.
    pub async fn invalidate(&self, rejected: &Credential) {
        self.cached
            .lock()
            .await
            .take_if(|known| known.expiry == rejected.expiry && known.authorization == rejected.authorization);
    }
}

async fn load_credential(kubeconfig: &Kubeconfig) -> io::Result<Credential> {
    let user = &kubeconfig.user;
    let mut credential = Credential::default();
    if let Some(path) = user.token_file.clone() {
        let token = blocking(move || document::read_bytes(&path).on("read", &path)).await?;
        credential.authorization = Some(authorization("Bearer", &document::text(&token)?)?);
        credential.expiry = Some(Timestamp::now() + TOKEN_FILE_PERIOD);
    } else if let Some(token) = &user.token {
        credential.authorization = Some(authorization("Bearer", token)?);
    } else if let Some((name, password)) = user.username.as_ref().zip(user.password.as_ref()) {
        credential.authorization = Some(authorization("Basic", &BASE64_STANDARD.encode(format!("{name}:{password}")))?);
    } else if let Some(plugin) = &user.exec {
        let cluster_info = plugin.provide_cluster_info.then(|| kubeconfig.cluster_info());
        credential = plugin.run(cluster_info.transpose().map_err(io::Error::other)?).await?;
    }
    Ok(credential)
}
