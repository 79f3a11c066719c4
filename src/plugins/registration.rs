//! Registers the plugin behind one socket: `GetInfo`, then its handler, then `NotifyRegistrationStatus`.

use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;
use tonic::Status;
use tonic::transport::Channel;

use self::proto::registration_client::RegistrationClient;
use self::proto::{InfoRequest, PluginInfo, RegistrationStatus};
use super::grpc;
use super::handler::{HandlerError, Plugin, PluginHandler, PluginSocket};
use crate::flow_control::BackOff;
use crate::metrics::Gauge;
use crate::problems::Problem;
use crate::transport::grpc_client::MAX_RESPONSE_BYTES;

mod proto {
    include!(concat!(env!("OUT_DIR"), "/pluginregistration.rs"));
}

const RETRY_DELAYS: BackOff = BackOff::new(Duration::from_millis(50), Duration::from_secs(30));

static PLUGINS: Gauge = Gauge::new(
    "plugin_manager_total_plugins",
    "Sockets that were found, and that are registered",
    &["socket_path", "state"],
);

/// One handler for each type of plugin.
pub type Handlers = Arc<[Arc<dyn PluginHandler>]>;

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("GetInfo failed: {}", .0.message())]
    GetInfo(Status),
    #[error("keelet registers CSI, DRA and device plugins, and this is a {0:?}")]
    UnknownType(String),
    #[error("{0}")]
    Refused(HandlerError),
    #[error("NotifyRegistrationStatus failed: {}", .0.message())]
    Notify(Status),
}

/// Registers the socket's plugin, and deregisters it once `removed` says that the socket has disappeared.
pub async fn run(handlers: Handlers, socket: PluginSocket, removed: CancellationToken) {
    let path = socket.path.to_string_lossy();
    let [desired, actual] = ["desired_state_of_world", "actual_state_of_world"].map(|state| [&*path, state]);
    PLUGINS.with(&desired).set(1.0);
    if removed.run_until_cancelled(register_with_retries(&handlers, &socket)).await.is_some() {
        PLUGINS.with(&actual).set(1.0);
    }
    removed.cancelled().await;
    PLUGINS.remove(&desired);
    PLUGINS.remove(&actual);
    for handler in handlers.iter() {
        handler.deregister(&socket).await;
    }
}

async fn register_with_retries(handlers: &Handlers, socket: &PluginSocket) {
    let mut back_off = RETRY_DELAYS;
    let problem = Problem::PluginNotRegistered.about(socket.path.display());
    while let Err(error) = register(handlers, socket).await {
        problem.report(error);
        back_off.wait().await;
    }
}

async fn register(handlers: &Handlers, socket: &PluginSocket) -> Result<(), Error> {
    let get_info = |channel, request| async move { client(channel).get_info(request).await };
    let info = grpc::call(&socket.path, InfoRequest {}, get_info).await.map_err(Error::GetInfo)?;
    let outcome = hand_to_handler(handlers, socket, info).await;
    let status = RegistrationStatus {
        plugin_registered: outcome.is_ok(),
        error: outcome.as_ref().err().map(Error::to_string).unwrap_or_default(),
    };
    let notify = |channel, request| async move { client(channel).notify_registration_status(request).await };
    let notified = grpc::call(&socket.path, status, notify).await;
    outcome.and(notified.map(drop).map_err(Error::Notify))
}

async fn hand_to_handler(handlers: &Handlers, socket: &PluginSocket, info: PluginInfo) -> Result<(), Error> {
    let Some(handler) = handlers.iter().find(|handler| handler.plugin_type() == info.r#type) else {
        return Err(Error::UnknownType(info.r#type));
    };
    let endpoint = info.endpoint.trim_start_matches("unix://");
    let endpoint = if endpoint.is_empty() { socket.path.clone() } else { endpoint.into() };
    let plugin =
        Plugin { socket: socket.clone(), name: info.name, endpoint, supported_versions: info.supported_versions };
    handler.register(plugin).await.map_err(Error::Refused)
}

fn client(channel: Channel) -> RegistrationClient<Channel> {
    RegistrationClient::new(channel).max_decoding_message_size(MAX_RESPONSE_BYTES)
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use hyper::server::conn::http2;
    use hyper::service::service_fn;
    use hyper_util::rt::{TokioExecutor, TokioIo};
    use tokio::net::UnixListener;
    use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
    use tonic::codegen::Service;
    use tonic::{Request, Response, async_trait};

    use super::proto::RegistrationStatusResponse;
    use super::proto::registration_server::{Registration, RegistrationServer};
    use super::*;

    /// Plays both the plugin and the handler, and sends a line for each call that it gets.
    #[derive(Clone)]
    struct Mock {
        reported_type: &'static str,
        calls: UnboundedSender<String>,
    }

    #[async_trait]
    impl Registration for Mock {
        async fn get_info(&self, _: Request<InfoRequest>) -> Result<Response<PluginInfo>, Status> {
            Ok(Response::new(PluginInfo {
                r#type: self.reported_type.into(),
                name: "a".into(),
                ..PluginInfo::default()
            }))
        }

        async fn notify_registration_status(
            &self,
            request: Request<RegistrationStatus>,
        ) -> Result<Response<RegistrationStatusResponse>, Status> {
            let RegistrationStatus { plugin_registered, error } = request.into_inner();
            self.calls.send(format!("notify {plugin_registered} {error}")).ok();
            Ok(Response::new(RegistrationStatusResponse {}))
        }
    }

    #[async_trait]
    impl PluginHandler for Mock {
        fn plugin_type(&self) -> &'static str {
            "Known"
        }

        async fn register(&self, plugin: Plugin) -> Result<(), HandlerError> {
            assert_eq!(plugin.endpoint, plugin.socket.path);
            Ok(self.calls.send(format!("register {}", plugin.name))?)
        }

        async fn deregister(&self, _: &PluginSocket) {
            self.calls.send("deregister".into()).ok();
        }
    }

    /// Serves a plugin in `dir` and starts its registration. Returns the calls, and the token that ends it.
    fn start(dir: &Path, reported_type: &'static str) -> (UnboundedReceiver<String>, CancellationToken) {
        let (calls, received) = unbounded_channel();
        let mock = Mock { reported_type, calls };
        let socket = PluginSocket { path: dir.join("a.sock"), inode: 0, modified: (0, 0) };
        let listener = UnixListener::bind(&socket.path).unwrap();
        let server = RegistrationServer::new(mock.clone());
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let server = server.clone();
                let service = service_fn(move |request| server.clone().call(request));
                tokio::spawn(http2::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(stream), service));
            }
        });
        let removed = CancellationToken::new();
        tokio::spawn(run(Arc::new([Arc::new(mock) as Arc<dyn PluginHandler>]), socket, removed.clone()));
        (received, removed)
    }

    #[tokio::test]
    async fn a_plugin_is_registered_then_told_so_and_deregistered_when_its_socket_goes() {
        let scratch = tempfile::tempdir().unwrap();
        let (mut calls, removed) = start(scratch.path(), "Known");
        assert_eq!(calls.recv().await.unwrap(), "register a");
        assert_eq!(calls.recv().await.unwrap(), "notify true ");
        removed.cancel();
        assert_eq!(calls.recv().await.unwrap(), "deregister");
    }

    #[tokio::test]
    async fn a_plugin_without_a_handler_is_told_why_and_tried_again() {
        let scratch = tempfile::tempdir().unwrap();
        let (mut calls, _removed) = start(scratch.path(), "Other");
        let refusal = "notify false keelet registers CSI, DRA and device plugins, and this is a \"Other\"";
        assert_eq!(calls.recv().await.unwrap(), refusal);
        assert_eq!(calls.recv().await.unwrap(), refusal);
    }
}
