//! The client certificate: followed in the kubeconfig's files, requested with a bootstrap token, and rotated.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use jiff::Timestamp;
use keelet_config::{Config, Error};
use keelet_host::blocking;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tower::BoxError;
use tracing::warn;

use super::request::Purpose;
use super::store::Store;
use super::{Credentials, Identity, Kubeconfig, metrics, request};
use crate::client::ApiClient;
use crate::client::connection::Connection;
use crate::flow_control::RateLimiter;
use crate::supervisor;

/// How often the files are read again, for a certificate that someone else has renewed.
const PERIOD: Duration = Duration::from_secs(10);

/// The files that lead into the cluster.
pub struct Joining {
    kubeconfig: PathBuf,
    /// Set if keelet may request certificates.
    issuing: Option<Issuing>,
}

struct Issuing {
    node_name: String,
    store: Store,
    bootstrap: Option<PathBuf>,
    rotates: bool,
}

impl Joining {
    pub fn by(kubeconfig: &Path) -> Self {
        Self { kubeconfig: kubeconfig.into(), issuing: None }
    }

    pub fn of_node(config: &Config) -> Option<Self> {
        let bootstrap = config.options.bootstrap_kubeconfig.clone();
        let rotates = config.kubelet.rotate_certificates;
        let node_name = config.node_name.clone();
        let store = Store::new(&config.paths.certificates, "client");
        let issuing = (rotates || bootstrap.is_some()).then_some(Issuing { node_name, store, bootstrap, rotates });
        Some(Self { kubeconfig: config.options.kubeconfig.clone()?, issuing })
    }

    fn given_certificate(&self) -> Result<Option<Identity>, Error> {
        Kubeconfig::read(&self.kubeconfig)?.identity()
    }

    /// The best certificate on disk. Any valid one beats an expired one. Blocks.
    fn certificate(&self) -> Option<Identity> {
        let given = self.given_certificate().ok().flatten();
        let candidates = match &self.issuing {
            Some(Issuing { store, rotates: true, .. }) => [store.current(), given],
            Some(Issuing { store, .. }) => [given, store.current()],
            None => [given, None],
        };
        candidates.into_iter().flatten().min_by_key(|identity| !is_valid(identity))
    }

    /// The bootstrap kubeconfig, if it exists: kubeadm always names one, and deletes it after the join.
    fn bootstrap(&self) -> Result<Option<Kubeconfig>, Error> {
        let path = self.issuing.as_ref().and_then(|issuing| issuing.bootstrap.as_deref());
        path.filter(|path| path.exists()).map(Kubeconfig::read).transpose()
    }

    /// The kubeconfig to connect by. While the node has yet to join, that is the one which it will write.
    fn kubeconfig(&self) -> Result<Kubeconfig, Error> {
        let own = Kubeconfig::read(&self.kubeconfig).and_then(|own| Ok((own.identity()?, own)));
        let has_joined = own.as_ref().is_ok_and(|(identity, _)| identity.as_ref().is_some_and(is_valid));
        if let Some(Issuing { store, .. }) = self.issuing.as_ref().filter(|_| !has_joined) {
            if let Some(bootstrap) = self.bootstrap()? {
                bootstrap.identity()?;
                let next = bootstrap.for_certificate(&self.kubeconfig, &store.current_path());
                if store.current().as_ref().is_some_and(is_valid) {
                    next.save().map_err(|error| Error::new("--kubeconfig", error))?;
                }
                return Ok(next);
            }
            // The static pods need looking after also while the certificate is expired or missing.
            return Kubeconfig::read(&self.kubeconfig);
        }
        Ok(own?.1)
    }

    /// Puts a certificate that stands in the kubeconfig itself into the store. kubeadm waits for it there.
    fn adopt(&self, kubeconfig: &Kubeconfig) -> Result<bool, Error> {
        let Some(Issuing { store, rotates: true, .. }) = &self.issuing else { return Ok(false) };
        if !kubeconfig.user.has_inline_certificate() || store.current().as_ref().is_some_and(is_valid) {
            return Ok(false);
        }
        let pem = kubeconfig.certificate_pem()?.unwrap_or_default();
        store.save(&pem).map(|()| true).map_err(|error| Error::new("--cert-dir", error))
    }
}

fn is_valid(identity: &Identity) -> bool {
    identity.time_left(Timestamp::now()).is_some()
}

/// Returns at once, with or without a certificate, so that static pods need no API server.
pub fn connect(joining: Joining) -> Result<Arc<Connection>, Error> {
    let kubeconfig = joining.kubeconfig()?;
    let is_adopted = joining.adopt(&kubeconfig)?;
    let certificate = watch::Sender::new(joining.certificate());
    let connection = Connection::new(&kubeconfig, Credentials::new(&kubeconfig, certificate.subscribe()))?;
    let has_certificate = kubeconfig.user.has_certificate();
    let api = joining
        .issuing
        .as_ref()
        .filter(|issuing| issuing.rotates || has_certificate)
        .map(|_| unthrottled(connection.clone()));
    let keeper = Keeper { joining: Arc::new(joining), certificate, needs_certificate: has_certificate };
    supervisor::spawn("client certificate", async move {
        let renewal =
            api.zip(keeper.joining.issuing.as_ref()).map(|(api, issuing)| keeper.renew(api, issuing, is_adopted));
        tokio::join!(keeper.follow_files(), OptionFuture::from(renewal));
    });
    Ok(connection)
}

fn unthrottled(connection: Arc<Connection>) -> ApiClient {
    ApiClient::over(Some(connection), RateLimiter::new(0, 0))
}

struct Keeper {
    joining: Arc<Joining>,
    certificate: watch::Sender<Option<Identity>>,
    /// False if the kubeconfig has a token or a plugin to ask with.
    needs_certificate: bool,
}

impl Keeper {
    async fn follow_files(&self) {
        while !self.certificate.is_closed() {
            sleep(PERIOD).await;
            self.read_files().await;
        }
    }

    /// Files that are broken, or only half replaced, leave the last certificate in use.
    async fn read_files(&self) {
        let joining = self.joining.clone();
        if let Some(found) = blocking(move || joining.certificate()).await {
            self.certificate.send_if_modified(|held| held.replace(found.clone()).as_ref() != Some(&found));
        }
    }

    /// As upstream, replaces an adopted certificate at once.
    async fn renew(&self, api: ApiClient, issuing: &Issuing, mut is_adopted: bool) {
        let failures = "kubelet_certificate_manager_client_expiration_renew_errors";
        let failures = metrics::of_renewal("client", failures, self.certificate.subscribe());
        let luck = fastrand::f64();
        let mut back_off = request::BACK_OFF;
        loop {
            let held = self.certificate.borrow().clone();
            let now = Timestamp::now();
            let time_left = held.as_ref().and_then(|held| held.time_left(now));
            let wait = match &held {
                Some(held) if issuing.rotates => held.time_until_renewal(luck, now),
                _ => time_left.unwrap_or_default(),
            };
            if !is_adopted && !wait.is_zero() {
                back_off.reset();
                sleep(wait.min(PERIOD)).await;
                continue;
            }
            let outcome = match time_left {
                Some(time_left) => issuing.rotate(&api, time_left).await,
                None => self.bootstrap(&api, issuing).await,
            };
            match outcome {
                Ok(()) => is_adopted = false,
                Err(error) => {
                    warn!(%error, "cannot get a client certificate");
                    failures.inc();
                }
            }
            self.read_files().await;
            // Also after a success, in case the signer's certificates are due at once.
            back_off.wait().await;
        }
    }

    /// Reads the bootstrap kubeconfig anew each time, because the operator may have brought a fresh token.
    async fn bootstrap(&self, own_api: &ApiClient, issuing: &Issuing) -> Result<(), BoxError> {
        let joining = self.joining.clone();
        match blocking(move || joining.bootstrap()).await? {
            Some(bootstrap) => {
                let credentials = Credentials::new(&bootstrap, watch::channel(bootstrap.identity()?).1);
                issuing.request(&unthrottled(Connection::new(&bootstrap, credentials)?)).await?;
                let own = bootstrap.for_certificate(&self.joining.kubeconfig, &issuing.store.current_path());
                Ok(blocking(move || own.save()).await?)
            }
            None if self.needs_certificate => {
                let joining = self.joining.clone();
                let fault = blocking(move || joining.given_certificate().err()).await;
                let cause = fault.map_or_else(|| "the node's has expired".into(), |error| error.to_string());
                Err(format!("{cause}; put a kubeconfig with a token at --bootstrap-kubeconfig").into())
            }
            None => issuing.request(own_api).await,
        }
    }
}

impl Issuing {
    async fn request(&self, api: &ApiClient) -> Result<(), BoxError> {
        request::issue(api, &self.node_name, Purpose::Client, &self.store).await.map(drop)
    }

    async fn rotate(&self, api: &ApiClient, time_left: Duration) -> Result<(), BoxError> {
        let outcome = timeout(time_left, self.request(api)).await;
        outcome.map_err(|_| "the certificate expired before its successor was approved")?
    }
}
