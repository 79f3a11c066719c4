//! The errors of the device manager. Their texts reach pods' statuses, and plugins that try to register.

use std::io;

use crate::resources::topology::NumaMask;

/// A call to a device plugin has failed.
#[derive(Debug, thiserror::Error)]
#[error("the plugin's {method} failed: {message}")]
pub struct CallError {
    pub method: &'static str,
    pub message: String,
}

/// Why a device plugin's registration is refused.
#[derive(Debug, thiserror::Error)]
pub enum RegistrationError {
    #[error("the endpoint {endpoint:?} must be the name of a socket in {dir}")]
    EndpointOutsideDirectory { endpoint: String, dir: &'static str },
    #[error("keelet speaks v1beta1, not {0:?}")]
    UnsupportedVersions(Vec<String>),
    #[error("{0:?} is not the name of an extended resource, such as example.com/gpu")]
    InvalidResourceName(String),
    #[error(transparent)]
    InvalidSocketPath(#[from] tonic::transport::Error),
    #[error(transparent)]
    Call(#[from] CallError),
}

/// Why devices of one resource cannot be allocated to a container.
#[derive(Debug, thiserror::Error)]
pub enum AllocateError {
    #[error("its plugin has not registered")]
    NotRegistered,
    #[error("{requested} devices are wanted, and {available} are healthy and free")]
    TooFewDevices { requested: usize, available: usize },
    #[error("{requested} devices are wanted on the NUMA nodes {nodes}, and {available} are healthy and free there")]
    TooFewAligned { requested: usize, available: usize, nodes: NumaMask },
    #[error("another pod has got the chosen devices")]
    Conflict,
    #[error("the plugin's Allocate returned nothing")]
    EmptyResponse,
    #[error(transparent)]
    Call(#[from] CallError),
    #[error(transparent)]
    Checkpoint(#[from] io::Error),
}

/// Why a container cannot be created with its devices.
#[derive(Debug, thiserror::Error)]
pub enum ContainerError {
    #[error("cannot allocate {resource}: {cause}")]
    Allocate { resource: String, cause: AllocateError },
    #[error(
        "{resource} comes as a CDI device, which the runtime would ignore; use containerd 1.7.2 or later with enable_cdi"
    )]
    CdiUnsupported { resource: String },
}
