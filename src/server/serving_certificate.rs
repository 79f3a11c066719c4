//! The certificate of the HTTPS API: one that the cluster has issued, one from files, or a self-signed one.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use keelet_config::{Config, Error};
use keelet_host::files;
use keelet_model::Node;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio::sync::watch;
use tracing::info;

use super::file_reloader::FileReloader;
use crate::client::ApiClient;
use crate::client::credentials::{Identity, serving};

/// Chooses the certificate for each handshake. One that the cluster has issued takes precedence over the files.
#[derive(Debug)]
pub struct ServingCertificate {
    issued: Option<watch::Receiver<Option<Identity>>>,
    files: Option<FileReloader<Identity, 2>>,
}

impl ServingCertificate {
    /// Without `tlsCertFile` or `serverTLSBootstrap`, it uses a self-signed pair in `--cert-dir`, and creates it once.
    pub fn new(config: &Config, api: &ApiClient, node: watch::Receiver<Option<Node>>) -> Result<Self, Error> {
        let kubelet = &config.kubelet;
        let dir = &config.paths.certificates;
        if kubelet.server_tls_bootstrap && api.is_standalone() {
            return Err(Error::new("serverTLSBootstrap", "needs --kubeconfig"));
        }
        let mut pair = Some([kubelet.tls_cert_file.clone(), kubelet.tls_private_key_file.clone()])
            .filter(|[certificate, _]| !certificate.as_os_str().is_empty());
        if pair.is_none() && !kubelet.server_tls_bootstrap {
            let self_signed = ["kubelet.crt", "kubelet.key"].map(|name| dir.join(name));
            if !self_signed.iter().all(|file| file.exists()) {
                self_sign(&config.node_name, dir, &self_signed).map_err(|error| Error::new("--cert-dir", error))?;
            }
            pair = Some(self_signed);
        }
        let files = pair.map(|pair| FileReloader::new(pair, |[certificate, key]| Identity::read(certificate, key)));
        let files = files.transpose()?;
        let from_files = files.as_ref().map(FileReloader::get);
        Ok(Self {
            issued: kubelet.server_tls_bootstrap.then(|| serving::start(config, api.clone(), node, from_files)),
            files,
        })
    }
}

impl ResolvesServerCert for ServingCertificate {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        let issued = self.issued.as_ref().and_then(|issued| issued.borrow().clone());
        issued.or_else(|| self.files.as_ref().map(FileReloader::get)).map(|identity| identity.pair)
    }
}

fn self_sign(node_name: &str, dir: &Path, [certificate, key]: &[PathBuf; 2]) -> std::io::Result<()> {
    let mut subject = rcgen::CertificateParams::new([node_name.to_owned()]).map_err(std::io::Error::other)?;
    subject.distinguished_name.push(rcgen::DnType::CommonName, node_name);
    let key_pair = rcgen::KeyPair::generate().map_err(std::io::Error::other)?;
    let signed = subject.self_signed(&key_pair).map_err(std::io::Error::other)?;
    files::make_dirs(dir, 0o755)?;
    // The certificate is removed first and written last, so that no crash leaves it beside another key.
    files::remove_file(certificate)?;
    files::write_durably(key, key_pair.serialize_pem().as_bytes(), 0o600)?;
    files::write_durably(certificate, signed.pem().as_bytes(), 0o644)?;
    info!(file = %certificate.display(), "made a self-signed serving certificate");
    Ok(())
}
