//! Typed, defaulted, validated configuration: the kubelet's flags and files, and kube-proxy's.

mod duration;
mod error;
mod eviction;
mod feature_gates;
pub mod flags;
mod image_verification;
mod kubelet;
mod layer;
mod layers;
mod line_numbers;
mod load;
mod options;
mod overlay;
mod paths;
pub mod proxy;
#[cfg(any(test, feature = "samples"))]
mod samples;
mod section;
mod unsupported_fields;
mod validate;

pub use self::duration::{GoDuration, ParseDurationError};
pub use self::error::Error;
pub use self::eviction::{EvictionSignal, Threshold};
pub use self::kubelet::{
    AuthorizationMode, CgroupDriver, CpuManagerPolicy, KubeletConfig, LogFormat, Logging, SwapBehavior, TlsVersion,
    VerificationPolicy,
};
pub use self::layer::{API_VERSION, KIND};
pub use self::line_numbers::LineNumbers;
pub use self::load::Config;
pub use self::options::Options;
pub use self::paths::Paths;

/// The version that the Node reports as `kubeletVersion`.
pub const VERSION: &str = concat!("v1.34.3+keelet.", env!("CARGO_PKG_VERSION"));

#[cfg(test)]
mod tests;
