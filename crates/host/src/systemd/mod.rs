//! Talks to systemd: service notifications, slices, and shutdown inhibitors.

pub mod journal;
pub mod logind;
pub mod notify;
pub mod slices;
