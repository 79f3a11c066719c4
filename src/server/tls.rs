//! The TLS settings of the HTTPS API: versions, cipher suites, and the request for a client certificate.

use std::sync::Arc;

use keelet_config::{Config, Error, TlsVersion};
use keelet_model::Node;
use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::version::{TLS12, TLS13};
use rustls::{DigitallySignedStruct, DistinguishedName, ServerConfig, SignatureScheme, SupportedCipherSuite};
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;
use tracing::warn;

use super::serving_certificate::ServingCertificate;
use crate::client::ApiClient;
use crate::transport::tls::{chain, provider};

/// Builds the acceptor. With `serverTLSBootstrap`, it also starts the rotation of the serving certificate.
pub fn acceptor(config: &Config, api: &ApiClient, node: watch::Receiver<Option<Node>>) -> Result<TlsAcceptor, Error> {
    let kubelet = &config.kubelet;
    let versions: &[_] = if kubelet.tls_min_version == TlsVersion::Tls13 { &[&TLS13] } else { &[&TLS12, &TLS13] };
    let mut provider = provider_with_suites(&kubelet.tls_cipher_suites);
    if let Some(curves) = kubelet.tls_curve_preferences.as_ref().filter(|curves| !curves.is_empty()) {
        provider.kx_groups.retain(|group| curves.contains(&group.name().into()));
        if provider.kx_groups.is_empty() {
            return Err(Error::new("tlsCurvePreferences", "keelet offers none of these; add 23, 24, 25, 29 or 4588"));
        }
    }
    let client_verifier = Arc::new(DeferredClientVerifier {
        requests_certificate: !kubelet.authentication.x509.client_ca_file.as_os_str().is_empty(),
        algorithms: provider.signature_verification_algorithms,
    });
    let mut server = ServerConfig::builder_with_provider(Arc::new(provider))
        .with_protocol_versions(versions)
        .map_err(|error| Error::new("tlsCipherSuites", error))?
        .with_client_cert_verifier(client_verifier)
        .with_cert_resolver(Arc::new(ServingCertificate::new(config, api, node)?));
    server.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(server).into())
}

/// Returns a provider that offers only the named cipher suites. As in Go, the list does not apply to TLS 1.3.
fn provider_with_suites(names: &[String]) -> CryptoProvider {
    let has_name = |suite: &SupportedCipherSuite, name: &str| {
        let suite_name = suite.suite().as_str().unwrap_or_default().replace("TLS13_", "TLS_");
        suite_name == name || suite_name == format!("{name}_SHA256")
    };
    let mut provider = CryptoProvider::clone(&provider());
    for name in names.iter().filter(|name| !provider.cipher_suites.iter().any(|suite| has_name(suite, name))) {
        warn!("tlsCipherSuites: keelet does not offer {name}");
    }
    provider
        .cipher_suites
        .retain(|suite| names.is_empty() || suite.tls13().is_some() || names.iter().any(|name| has_name(suite, name)));
    provider
}

/// Completes the handshake with any client that holds its certificate's key. The chain is verified at each request
/// instead, so that a client with an unknown certificate can still send a token, and an expired one stops working.
#[derive(Debug)]
struct DeferredClientVerifier {
    requests_certificate: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ClientCertVerifier for DeferredClientVerifier {
    fn offer_client_auth(&self) -> bool {
        self.requests_certificate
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
