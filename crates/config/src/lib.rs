//! Typed, defaulted, validated configuration: the kubelet's flags and files, and kube-proxy's.

mod duration;
pub mod flags;
mod gates;
mod image_verification;
mod kubelet;
mod layers;
mod lines;
mod load;
mod overlay;
mod paths;
pub mod proxy;
#[cfg(any(test, feature = "samples"))]
mod samples;
mod support;
mod threshold;
mod validate;

pub use self::duration::GoDuration;
pub use self::image_verification::VerificationPolicy;
pub use self::kubelet::{
    AuthorizationMode, CgroupDriver, CpuPolicy, KubeletConfig, LogFormat, Logging, SwapBehavior, TlsVersion,
};
pub use self::layers::{API_VERSION, KIND};
pub use self::lines::Lines;
pub use self::load::{Config, Options};
pub use self::paths::Paths;
pub use self::threshold::{Signal, Threshold};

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
