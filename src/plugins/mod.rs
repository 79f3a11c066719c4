//! Finds the plugins that put a socket in `plugins_registry/`, and hands each to the handler for its type.
//!
//! [`watcher`] follows the directory, and starts one task for each socket. That task speaks the protocol in
//! [`registration`], and calls a [`PluginHandler`].

pub mod grpc;
mod handler;
mod registration;
mod watcher;

pub use self::handler::{HandlerError, Plugin, PluginHandler, PluginSocket};
pub use self::watcher::start_watcher;
