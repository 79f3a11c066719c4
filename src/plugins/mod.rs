//! The watcher of plugins' sockets.
