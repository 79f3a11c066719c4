//! Finds the client certificate on disk: in the kubeconfig, or in the store under `--cert-dir`. Its reads block.

use std::path::{Path, PathBuf};

use jiff::Timestamp;
use keelet_config::{Config, Error};

use super::store::Store;
use crate::client::credentials::{Identity, Kubeconfig};

/// The places where a client's credentials may be.
pub struct CertificateFiles {
    pub(super) kubeconfig: PathBuf,
    /// This is `None` unless keelet may request certificates.
    pub(super) csr_settings: Option<CsrSettings>,
}

/// What the node needs to request its own client certificate.
pub(super) struct CsrSettings {
    pub node_name: String,
    pub store: Store,
    bootstrap: Option<PathBuf>,
    pub is_rotation_enabled: bool,
}

impl CertificateFiles {
    /// Uses only what the kubeconfig names, and never requests a certificate.
    pub fn from_kubeconfig(kubeconfig: &Path) -> Self {
        Self { kubeconfig: kubeconfig.into(), csr_settings: None }
    }

    /// Returns `None` in standalone mode.
    pub fn for_node(config: &Config) -> Option<Self> {
        let bootstrap = config.options.bootstrap_kubeconfig.clone();
        let is_rotation_enabled = config.kubelet.rotate_certificates;
        let node_name = config.node_name.clone();
        let store = Store::new(&config.paths.certificates, "client");
        let csr_settings = (is_rotation_enabled || bootstrap.is_some()).then_some(CsrSettings {
            node_name,
            store,
            bootstrap,
            is_rotation_enabled,
        });
        Some(Self { kubeconfig: config.options.kubeconfig.clone()?, csr_settings })
    }

    pub(super) fn configured_certificate(&self) -> Result<Option<Identity>, Error> {
        Kubeconfig::read(&self.kubeconfig)?.identity()
    }

    /// The best certificate on disk. A valid one beats an expired one, and with rotation the store's comes first.
    pub(super) fn best_certificate(&self) -> Option<Identity> {
        let configured = self.configured_certificate().ok().flatten();
        let candidates = match &self.csr_settings {
            Some(CsrSettings { store, is_rotation_enabled: true, .. }) => [store.current(), configured],
            Some(CsrSettings { store, .. }) => [configured, store.current()],
            None => [configured, None],
        };
        candidates.into_iter().flatten().min_by_key(|identity| !is_valid(identity))
    }

    /// The bootstrap kubeconfig, if it exists: kubeadm always names one, and deletes it after the join.
    pub(super) fn bootstrap_kubeconfig(&self) -> Result<Option<Kubeconfig>, Error> {
        let path = self.csr_settings.as_ref().and_then(|csr_settings| csr_settings.bootstrap.as_deref());
        path.filter(|path| path.exists()).map(Kubeconfig::read).transpose()
    }

    /// The kubeconfig to connect with. Until TLS bootstrapping is done, this is the one that it will write.
    pub(super) fn effective_kubeconfig(&self) -> Result<Kubeconfig, Error> {
        let node_kubeconfig = Kubeconfig::read(&self.kubeconfig)
            .and_then(|node_kubeconfig| Ok((node_kubeconfig.identity()?, node_kubeconfig)));
        let is_bootstrapped =
            node_kubeconfig.as_ref().is_ok_and(|(identity, _)| identity.as_ref().is_some_and(is_valid));
        if let Some(CsrSettings { store, .. }) = self.csr_settings.as_ref().filter(|_| !is_bootstrapped) {
            if let Some(bootstrap) = self.bootstrap_kubeconfig()? {
                bootstrap.identity()?;
                let next = bootstrap.for_certificate(&self.kubeconfig, &store.current_path());
                if store.current().as_ref().is_some_and(is_valid) {
                    next.save().map_err(|error| Error::new("--kubeconfig", error))?;
                }
                return Ok(next);
            }
            // Static pods have to run even while the certificate is expired or missing, so that is no error.
            return Kubeconfig::read(&self.kubeconfig);
        }
        Ok(node_kubeconfig?.1)
    }

    /// Copies a certificate that is inline in the kubeconfig to the store, where kubeadm waits for it. Returns whether
    /// it did.
    pub(super) fn store_inline_certificate(&self, kubeconfig: &Kubeconfig) -> Result<bool, Error> {
        let Some(CsrSettings { store, is_rotation_enabled: true, .. }) = &self.csr_settings else { return Ok(false) };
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
