//! The one source of TLS algorithms.

mod cbc;
pub mod chain;
mod p521;
mod servers;

use std::sync::{Arc, LazyLock};

use rustls::client::WantsClientCert;
use rustls::crypto::CryptoProvider;
use rustls::{ClientConfig, ConfigBuilder, WantsVerifier};

pub use self::servers::{trusting, trusting_any_server};

pub fn provider() -> Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
        let mut provider = rustls::crypto::aws_lc_rs::default_provider();
        provider.kx_groups.push(&p521::Group);
        provider.into()
    });
    PROVIDER.clone()
}

pub fn client() -> ConfigBuilder<ClientConfig, WantsVerifier> {
    client_of(provider())
}

/// For probes and hooks. These check no certificate, so the weaker suites that Go offers take nothing away.
pub fn client_for_pods() -> ConfigBuilder<ClientConfig, WantsClientCert> {
    let mut provider = CryptoProvider::clone(&provider());
    provider.cipher_suites.extend(cbc::suites());
    client_of(provider.into()).dangerous().with_custom_certificate_verifier(Arc::new(servers::AnyServer))
}

fn client_of(provider: Arc<CryptoProvider>) -> ConfigBuilder<ClientConfig, WantsVerifier> {
    let builder = ClientConfig::builder_with_provider(provider);
    builder.with_safe_default_protocol_versions().expect("there are cipher suites for every default version")
}
