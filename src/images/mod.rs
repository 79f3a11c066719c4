//! Gets a container's image onto the node.
//!
//! [`manager`] applies the pull policy. [`verification`] decides whether a pod may use an image that is already there.
//! [`puller`] pulls it, with credentials from a [`keyring`] or from [`credential_providers`], and [`pull_manager`]
//! records whose credentials those were. A pod begins with [`early_pulls`], and pods join each other in [`shared_pulls`].

mod credential_provider_config;
mod credential_providers;
mod docker_config;
pub mod early_pulls;
mod error;
mod keyring;
mod manager;
mod missing_secrets;
mod pull_manager;
mod pull_outcome;
mod pull_records;
mod puller;
mod reference;
mod request;
mod shared_pulls;
mod verification;

pub use self::error::{ERR_IMAGE_PULL, IMAGE_PULL_BACK_OFF, ImageError};
pub use self::manager::ImageManager;
pub use self::missing_secrets::images_without_secret;
pub use self::request::ImageRequest;
