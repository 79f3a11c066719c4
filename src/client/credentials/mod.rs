//! How the node proves who it is: to the API server, and to the clients of its own API.
//!
//! One task keeps the [`client`] certificate and another the [`serving`] one. Each publishes on a watch channel.

mod client;
mod identity;
mod kubeconfig;
mod metrics;
mod plugin;
mod request;
pub mod serving;
mod store;

use std::io;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::HeaderValue;
use jiff::{SignedDuration, Timestamp};
use keelet_host::{IoContext, blocking};
use keelet_model::document;
use tokio::sync::{Mutex, watch};

pub use self::client::{Joining, connect};
pub use self::identity::{Identity, certificates};
pub use self::kubeconfig::Kubeconfig;
use crate::supervisor;

const TOKEN_FILE_PERIOD: SignedDuration = SignedDuration::from_secs(60);

/// What one request shows.
#[derive(Clone, Default, PartialEq)]
pub struct Credential {
    pub authorization: Option<HeaderValue>,
    pub identity: Option<Identity>,
    expiry: Option<Timestamp>,
}

/// Where a connection gets the credential for each request.
pub struct Credentials {
    kubeconfig: Arc<Kubeconfig>,
    certificate: watch::Receiver<Option<Identity>>,
    /// What the kubeconfig's token, token file or plugin last gave. The lock makes requests share one run of a plugin.
    cached: Arc<Mutex<Option<Credential>>>,
}

impl Credentials {
    fn new(kubeconfig: &Kubeconfig, certificate: watch::Receiver<Option<Identity>>) -> Self {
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
            // A plugin may take longer than the request that started it has.
            None => supervisor::spawn_isolated("credential plugin", async move {
                io::Result::Ok(cached.insert(obtain(&kubeconfig).await?).clone())
            })
            .await?
            .ok_or_else(|| io::Error::other("the credential plugin's task panicked"))??,
        };
        Ok(Credential { identity: identity.or(credential.identity), ..credential })
    }

    /// The API server did not accept `shown`, so the next request asks the token file or the plugin again.
    pub async fn doubt(&self, shown: &Credential) {
        self.cached
            .lock()
            .await
            .take_if(|known| known.expiry == shown.expiry && known.authorization == shown.authorization);
    }
}

async fn obtain(kubeconfig: &Kubeconfig) -> io::Result<Credential> {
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
        credential = plugin.run(kubeconfig).await?;
    }
    Ok(credential)
}

fn authorization(scheme: &str, secret: &str) -> io::Result<HeaderValue> {
    let mut value = HeaderValue::from_str(&format!("{scheme} {}", secret.trim()))
        .map_err(|_| io::Error::other("the token holds a character that a header cannot"))?;
    value.set_sensitive(true);
    Ok(value)
}
