//! Generates the CRI configuration of sandboxes and containers from a pod's spec.

mod container;
mod container_inputs;
mod dns;
mod env_file;
mod environment;
mod error;
mod generator;
mod hosts;
mod mounts;
pub mod sandbox;
mod security_context;
mod user_namespaces;

pub use self::container_inputs::ContainerInputs;
pub use self::environment::{expand, follow_references};
pub use self::error::Error;
pub use self::generator::ConfigGenerator;
pub use self::mounts::is_recursively_read_only;
pub use self::user_namespaces::UserNamespaceManager;
