//! Requests and rotates the node's certificates, as the kubelet's certificate manager does.
//!
//! One task manages the [`client`] certificate and another the [`serving`] one. Each publishes on a watch channel.

mod client;
mod client_files;
mod csr;
mod metrics;
pub mod serving;
mod store;

pub use self::client::connect;
pub use self::client_files::CertificateFiles;
