//! TLS algorithms and certificate verification, extended to accept the peers that Go's `crypto/tls` accepts.

mod algorithms;
mod cbc;
pub mod chain;
mod client_config;
mod p521;
mod server_verifier;

pub use self::algorithms::provider;
pub use self::client_config::{client, client_for_pods, trusting, trusting_any_server};
