//! A connection for the calls that must outlive keelet. The runtime cancels a call whose socket closes, and a cancelled
//! start fails its container. So while such calls are under way, a child process keeps the socket open too: see
//! [`socket_holder`].

use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use futures::FutureExt;
use hyper_util::rt::TokioIo;
use keelet_host::lock;
use keelet_host::process::socket_holder;
use tokio::net::UnixStream;
use tokio::time::sleep;
use tonic::transport::{Channel, Endpoint};
use tracing::warn;

use crate::supervisor;

/// The connection stays open for this long after a call, so that one child process serves all calls of a pod's start.
const LINGER: Duration = Duration::from_millis(250);

/// Opens its connection on demand.
pub struct DetachedConnection {
    socket: PathBuf,
    current: Mutex<Weak<Channel>>,
}

impl DetachedConnection {
    pub fn new(socket: PathBuf) -> Self {
        Self { socket, current: Mutex::default() }
    }

    /// Calls share one connection. It closes, and its child process ends, `LINGER` after the last of them.
    pub async fn call<F: Future>(&self, call: impl FnOnce(Channel) -> F) -> F::Output {
        let channel = self.channel();
        let response = call(Channel::clone(&channel)).await;
        supervisor::spawn("connection linger", sleep(LINGER).map(|()| drop(channel)));
        response
    }

    fn channel(&self) -> Arc<Channel> {
        let mut current = lock(&self.current);
        current.upgrade().unwrap_or_else(|| {
            let channel = Arc::new(self.open());
            *current = Arc::downgrade(&channel);
            channel
        })
    }

    fn open(&self) -> Channel {
        let socket = self.socket.clone();
        let holder_process = Arc::new(Mutex::new(None));
        let connect = move |_| {
            let socket = socket.clone();
            let holder_process = holder_process.clone();
            async move {
                let stream = UnixStream::connect(socket).await?;
                match stream.as_fd().try_clone_to_owned().and_then(socket_holder::spawn) {
                    Ok(child) => *lock(&holder_process) = Some(child),
                    Err(error) => warn!(%error, "cannot start a holder, so a crash now would cancel a start"),
                }
                io::Result::Ok(TokioIo::new(stream))
            }
        };
        Endpoint::from_static("http://localhost").connect_with_connector_lazy(tower::service_fn(connect))
    }
}
