//! The errors of dynamic resource allocation. Their texts reach pods' events, and drivers that try to register.

use std::io;

use keelet_model::ClaimNotGenerated;

use crate::client;

/// Why a driver's registration is refused.
#[derive(Debug, thiserror::Error)]
pub enum RegistrationError {
    #[error("keelet speaks v1.DRAPlugin and v1beta1.DRAPlugin, not {0:?}")]
    UnsupportedVersions(Vec<String>),
    #[error("{0:?} is not the name of a DRA driver, such as gpu.example.com")]
    InvalidName(String),
}

/// Why a pod's claims cannot be prepared or unprepared.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    NotGenerated(#[from] ClaimNotGenerated),
    #[error("cannot read ResourceClaim {claim}: {cause}")]
    Unreadable { claim: String, cause: client::Error },
    #[error("ResourceClaim {0} was not made for this pod")]
    NotOwned(String),
    #[error("ResourceClaim {0} is not allocated, or not reserved for this pod")]
    NotReserved(String),
    // Upstream's tests look for the first words in the event.
    #[error(
        "old ResourceClaim with same name {name} and different UID {uid} still exists, \
         for a pod that may have been deleted by force"
    )]
    NameInUse { name: String, uid: String },
    #[error("the record of the claims of pod {0} was lost, and has not been made anew yet")]
    Unrecorded(String),
    #[error("DRA driver {0} is not registered")]
    NotRegistered(String),
    #[error("{method} of DRA driver {driver} failed: {message}")]
    Call { method: &'static str, driver: String, message: String },
    #[error("{method} of DRA driver {driver} failed for ResourceClaim {claim}: {message}")]
    Claim { method: &'static str, driver: String, claim: String, message: String },
    #[error(
        "ResourceClaim {0} comes as a CDI device, which the runtime would ignore; use containerd 1.7.2 or later with enable_cdi"
    )]
    CdiUnsupported(String),
    #[error(transparent)]
    Checkpoint(#[from] io::Error),
}

impl Error {
    /// Whether a later try can succeed. A claim that is gone, or is no longer the pod's, does not come back.
    pub fn may_pass(&self) -> bool {
        match self {
            Self::NotOwned(_) | Self::NotReserved(_) => false,
            Self::Unreadable { cause, .. } => !cause.is(http::StatusCode::NOT_FOUND),
            _ => true,
        }
    }
}
