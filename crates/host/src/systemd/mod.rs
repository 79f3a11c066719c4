//! Talks to systemd: service notifications, slices, and shutdown inhibitors.

pub mod logind;
pub mod notify;
pub mod slices;
