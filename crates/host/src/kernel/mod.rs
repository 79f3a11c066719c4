//! The kernel's log, modules and settings.

pub mod kmsg;
pub mod modules;
pub mod sysctl;
