//! The one source of TLS algorithms.

use std::sync::{Arc, LazyLock};

use rustls::crypto::CryptoProvider;
use rustls::{ClientConfig, ConfigBuilder, WantsVerifier};

#[expect(deprecated, reason = "ring has no post-quantum key exchange, but it is small and builds quickly")]
pub fn provider() -> Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| rustls::crypto::ring::default_provider().into());
    PROVIDER.clone()
}

pub fn client() -> ConfigBuilder<ClientConfig, WantsVerifier> {
    let builder = ClientConfig::builder_with_provider(provider());
    builder.with_safe_default_protocol_versions().expect("ring has cipher suites for every default version")
}
