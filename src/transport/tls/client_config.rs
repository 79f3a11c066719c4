//! Builders of TLS client configurations, which differ in the servers that they trust.

use std::sync::Arc;

use rustls::client::{VerifierBuilderError, WantsClientCert};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use rustls::{ClientConfig, ConfigBuilder, WantsVerifier};

use super::server_verifier::{InsecureVerifier, RootVerifier};
use super::{cbc, provider};

type Builder = ConfigBuilder<ClientConfig, WantsClientCert>;

/// Trusts the servers whose certificates chain to one of `roots`.
pub fn trusting(roots: Vec<CertificateDer<'static>>) -> Result<Builder, VerifierBuilderError> {
    let verifier = RootVerifier::new(roots)?;
    Ok(client().dangerous().with_custom_certificate_verifier(Arc::new(verifier)))
}

/// Verifies no certificate, as `insecure-skip-tls-verify` asks.
pub fn trusting_any_server() -> Builder {
    client().dangerous().with_custom_certificate_verifier(Arc::new(InsecureVerifier))
}

/// Leaves the choice of roots to the caller.
pub fn client() -> ConfigBuilder<ClientConfig, WantsVerifier> {
    client_with(provider())
}

/// The configuration for probes and hooks. They verify no certificate, so the weaker CBC suites that Go offers cost
/// them no security.
pub fn client_for_pods() -> Builder {
    let mut provider = CryptoProvider::clone(&provider());
    provider.cipher_suites.extend(cbc::suites());
    client_with(provider.into()).dangerous().with_custom_certificate_verifier(Arc::new(InsecureVerifier))
}

fn client_with(provider: Arc<CryptoProvider>) -> ConfigBuilder<ClientConfig, WantsVerifier> {
    let builder = ClientConfig::builder_with_provider(provider);
    builder.with_safe_default_protocol_versions().expect("there are cipher suites for every default version")
}
