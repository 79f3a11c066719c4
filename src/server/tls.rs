//! The server's side of TLS.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use keelet_config::{Config, Error, TlsVersion};
use keelet_host::files;
use keelet_model::Node;
use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::version::{TLS12, TLS13};
use rustls::{DigitallySignedStruct, DistinguishedName, ServerConfig, SignatureScheme, SupportedCipherSuite};
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;
use tracing::{info, warn};

use super::reloaded::Reloaded;
use crate::client::ApiClient;
use crate::client::credentials::{Identity, serving};
use crate::transport::tls::{chain, provider};

pub fn acceptor(config: &Config, api: &ApiClient, node: watch::Receiver<Option<Node>>) -> Result<TlsAcceptor, Error> {
    let kubelet = &config.kubelet;
    let versions: &[_] = if kubelet.tls_min_version == TlsVersion::Tls13 { &[&TLS13] } else { &[&TLS12, &TLS13] };
    let provider = limited_to(&kubelet.tls_cipher_suites);
    let any_client = Arc::new(AnyClient {
        is_asked: !kubelet.authentication.x509.client_ca_file.as_os_str().is_empty(),
        algorithms: provider.signature_verification_algorithms,
    });
    let mut server = ServerConfig::builder_with_provider(Arc::new(provider))
        .with_protocol_versions(versions)
        .map_err(|error| Error::new("tlsCipherSuites", error))?
        .with_client_cert_verifier(any_client)
        .with_cert_resolver(Arc::new(Serving::new(config, api, node)?));
    server.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(server).into())
}

/// Where the serving certificate comes from. One that the cluster has issued beats the files.
#[derive(Debug)]
struct Serving {
    issued: Option<watch::Receiver<Option<Identity>>>,
    files: Option<Reloaded<Identity, 2>>,
}

impl Serving {
    fn new(config: &Config, api: &ApiClient, node: watch::Receiver<Option<Node>>) -> Result<Self, Error> {
        let kubelet = &config.kubelet;
        let dir = &config.paths.certificates;
        if kubelet.server_tls_bootstrap && api.is_standalone() {
            return Err(Error::new("serverTLSBootstrap", "needs --kubeconfig"));
        }
        let mut pair = Some([kubelet.tls_cert_file.clone(), kubelet.tls_private_key_file.clone()])
            .filter(|[certificate, _]| !certificate.as_os_str().is_empty());
        if pair.is_none() && !kubelet.server_tls_bootstrap {
            let own = pair.insert(["kubelet.crt", "kubelet.key"].map(|name| dir.join(name)));
            if !own.iter().all(|file| file.exists()) {
                self_sign(&config.node_name, dir, own).map_err(|error| Error::new("--cert-dir", error))?;
            }
        }
        let files = pair.map(|pair| Reloaded::new(pair, |[certificate, key]| Identity::read(certificate, key)));
        let files = files.transpose()?;
        let given = files.as_ref().map(Reloaded::get);
        Ok(Self {
            issued: kubelet.server_tls_bootstrap.then(|| serving::keep(config, api.clone(), node, given)),
            files,
        })
    }
}

impl ResolvesServerCert for Serving {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        let issued = self.issued.as_ref().and_then(|issued| issued.borrow().clone());
        issued.or_else(|| self.files.as_ref().map(Reloaded::get)).map(|identity| identity.pair)
    }
}

fn self_sign(node_name: &str, dir: &Path, [certificate, key]: &[PathBuf; 2]) -> std::io::Result<()> {
    let mut subject = rcgen::CertificateParams::new([node_name.to_owned()]).map_err(std::io::Error::other)?;
    subject.distinguished_name.push(rcgen::DnType::CommonName, node_name);
    let secret = rcgen::KeyPair::generate().map_err(std::io::Error::other)?;
    let signed = subject.self_signed(&secret).map_err(std::io::Error::other)?;
    files::make_dirs(dir, 0o755)?;
    // The certificate goes first and comes last, so that no crash leaves it beside another key.
    files::remove_file(certificate)?;
    files::write_durably(key, secret.serialize_pem().as_bytes(), 0o600)?;
    files::write_durably(certificate, signed.pem().as_bytes(), 0o644)?;
    info!(file = %certificate.display(), "made a self-signed serving certificate");
    Ok(())
}

/// As in Go, the list does not apply to TLS 1.3.
fn limited_to(names: &[String]) -> CryptoProvider {
    let is_called = |suite: &SupportedCipherSuite, name: &str| {
        let own = suite.suite().as_str().unwrap_or_default().replace("TLS13_", "TLS_");
        own == name || own == format!("{name}_SHA256")
    };
    let mut provider = CryptoProvider::clone(&provider());
    for name in names.iter().filter(|name| !provider.cipher_suites.iter().any(|suite| is_called(suite, name))) {
        warn!("tlsCipherSuites: keelet does not offer {name}");
    }
    provider
        .cipher_suites
        .retain(|suite| names.is_empty() || suite.tls13().is_some() || names.iter().any(|name| is_called(suite, name)));
    provider
}

/// Lets in any client that holds its certificate's key. The chain is judged at each request, where
/// a client with an unknown one can still show a token, and an expired one stops working.
#[derive(Debug)]
struct AnyClient {
    is_asked: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ClientCertVerifier for AnyClient {
    fn offer_client_auth(&self) -> bool {
        self.is_asked
    }

    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        chain::verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        chain::verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
