//! Node pressure: observes the eviction signals and compares them with the thresholds.

mod conditions;
mod monitor;
mod observer;
mod page_cache;
mod thresholds;

pub use self::conditions::Pressure;
pub use self::monitor::PressureMonitor;
pub use self::thresholds::{Resource, Threshold};
