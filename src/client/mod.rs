//! The client of the API server: requests, credentials, reflectors, events and the offline cache.

mod api;
pub mod authorizer_lag;
mod connect;
mod connection;
pub mod credentials;
mod error;
mod etcd_restore;
pub mod events;
#[cfg(test)]
pub mod fake;
mod metrics;
pub mod objects;
pub mod offline;
pub mod protobuf;
pub mod reachability;
pub mod reflector;
pub mod resource_path;
mod response;
mod retry_after;
mod server_version;
pub mod service_objects;
pub mod services;
mod status;
pub mod tokens;

pub use self::api::ApiClient;
pub use self::error::Error;
pub use self::response::PartialObjectMetadata;
