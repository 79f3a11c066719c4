//! systemd: being its service, managing its slices, and delaying its shutdown.

pub mod logind;
pub mod notify;
pub mod slices;
