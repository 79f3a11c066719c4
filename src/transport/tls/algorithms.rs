//! The algorithms that every TLS client and server of keelet uses.

use std::sync::{Arc, LazyLock};

use rustls::crypto::CryptoProvider;

use super::p521;

/// The defaults of rustls, plus key exchange on P-521.
pub fn provider() -> Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
        let mut provider = rustls::crypto::aws_lc_rs::default_provider();
        provider.kx_groups.push(&p521::P521);
        provider.into()
    });
    PROVIDER.clone()
}
