//! The node's side of `kubectl keelet doctor` and `kubectl keelet switch`. Its two commands are hidden.
//!
//! [`from_pod`] runs in the plugin's privileged pod. It checks the node, and hands the [`plan`] to a service of its own,
//! the [`trial`], which goes on whatever becomes of the pod, the agent or the operator's laptop.

pub mod from_pod;
mod plan;
pub mod trial;
