//! Startup, liveness and readiness probes. A running container with probes has one [`Prober`] task for all three. Its
//! [`results`] become the pod's conditions in `status/probe_conditions.rs`.

pub mod handler;
pub mod metrics;
mod prober;
mod request_target;
mod results;
mod schedule;

pub use self::prober::{Prober, ProberHandle};
pub use self::results::{ProbeKind, ProbeResults, ProbeStatus};
