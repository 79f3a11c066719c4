//! What a part of keelet implements to be told of the plugins of one type.

use std::path::PathBuf;

use tonic::async_trait;

/// Identifies one life of a registration socket. A plugin that restarts makes a new socket at the same path.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PluginSocket {
    pub path: PathBuf,
    pub(super) inode: u64,
    /// The seconds and nanoseconds of its mtime, which tell two sockets apart if an inode is used again.
    pub(super) modified: (i64, i64),
}

/// A plugin as it has described itself in its answer to `GetInfo`.
pub struct Plugin {
    pub socket: PluginSocket,
    pub name: String,
    /// The socket on which it serves its own interface.
    pub endpoint: PathBuf,
    pub supported_versions: Vec<String>,
}

/// Why a handler has refused a plugin. The text is logged and sent to the plugin.
pub type HandlerError = Box<dyn std::error::Error + Send + Sync>;

/// Registers the plugins of one type.
#[async_trait]
pub trait PluginHandler: Send + Sync {
    /// The type that its plugins report, such as `CSIPlugin`.
    fn plugin_type(&self) -> &'static str;

    /// Validates and registers a plugin. The call is repeated until the plugin has been told of a success, and is
    /// cancelled if the socket disappears.
    async fn register(&self, plugin: Plugin) -> Result<(), HandlerError>;

    /// Undoes whatever [`Self::register`] has done for a socket that has disappeared. Every handler is told of every
    /// socket, so it has to ignore those that it does not know.
    async fn deregister(&self, _socket: &PluginSocket) {}
}
