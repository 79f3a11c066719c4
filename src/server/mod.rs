//! What keelet serves: the kubelet's HTTPS API, the read-only and health ports, and the Unix sockets of the
//! PodResources API and of `keelet explain`.

mod auth;
mod checkpoint;
mod container_logs;
mod error;
pub mod explain;
mod file_reloader;
mod healthz;
mod listeners;
mod log_query;
mod node_logs;
mod own_log;
pub mod pod_resources;
mod pods;
mod request_metrics;
mod routes;
mod serving_certificate;
mod state;
mod stats;
mod streaming;
mod tls;

pub use self::listeners::{Listeners, try_health_port};
pub use self::state::ServerState;
