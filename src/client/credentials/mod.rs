//! How the node authenticates: to the API server, and to the clients of its own HTTPS API.

mod certificate_manager;
mod credential;
mod exec_plugin;
mod identity;
mod kubeconfig;
mod provider;

pub use self::certificate_manager::{CertificateFiles, connect, serving};
pub use self::identity::{Identity, certificates};
pub use self::kubeconfig::Kubeconfig;
pub use self::provider::CredentialProvider;
