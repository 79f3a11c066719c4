//! Typed, defaulted, validated configuration: the kubelet's flags and files, and kube-proxy's.

mod difference;
mod duration;
mod emulation;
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
mod release;
mod release_defaults;
mod resource_managers;
#[cfg(any(test, feature = "samples"))]
mod samples;
mod section;
mod unsupported_fields;
mod validate;

pub use self::difference::FieldChange;
pub use self::duration::{GoDuration, ParseDurationError};
pub use self::emulation::Emulation;
pub use self::error::Error;
pub use self::eviction::{EvictionSignal, Threshold};
pub use self::feature_gates::Feature;
pub use self::kubelet::{
    AuthorizationMode, CgroupDriver, CpuManagerPolicy, KubeletConfig, LogFormat, Logging, MemoryManagerPolicy,
    MemoryReservationPolicy, SwapBehavior, TlsVersion, TopologyManagerPolicy, TopologyManagerScope, VerificationPolicy,
};
pub use self::layer::{API_VERSION, KIND};
pub use self::line_numbers::LineNumbers;
pub use self::load::Config;
pub use self::options::Options;
pub use self::overlay::Overlay;
pub use self::paths::{Paths, installed_file};
pub use self::release::Release;
pub use self::resource_managers::CpuPolicyOption;

#[cfg(test)]
mod tests;
