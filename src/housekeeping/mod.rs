//! The node looking after itself.

pub mod pressure;
