//! Typed, defaulted, validated configuration, and the value types that it shares with API objects.

pub mod document;
mod duration;
pub mod flags;
mod gates;
mod image_verification;
mod kubelet;
mod layers;
mod lines;
mod load;
pub mod names;
mod overlay;
mod paths;
pub mod proxy;
mod quantity;
mod support;
mod taint;
mod threshold;
mod validate;

pub use duration::GoDuration;
pub use image_verification::VerificationPolicy;
pub use kubelet::{
    AuthorizationMode, CgroupDriver, CpuPolicy, KubeletConfig, LogFormat, Logging, SwapBehavior, TlsVersion,
};
pub use layers::{API_VERSION, KIND};
pub use lines::Lines;
pub use load::{Config, Options};
pub use paths::Paths;
pub use quantity::Quantity;
pub use taint::{Taint, TaintEffect};
pub use threshold::{Signal, Threshold};

/// What the Node reports as `kubeletVersion`.
pub const VERSION: &str = concat!("v1.34.3+keelet.", env!("CARGO_PKG_VERSION"));

#[derive(Debug, thiserror::Error)]
#[error("{origin}: {problem}")]
pub struct Error {
    /// The file or the flag.
    pub origin: String,
    pub problem: String,
}

impl Error {
    pub fn new(origin: impl ToString, problem: impl ToString) -> Self {
        Self { origin: origin.to_string(), problem: problem.to_string() }
    }
}

#[cfg(test)]
mod tests;
