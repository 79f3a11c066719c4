//! Serves the `Registration` service on `kubelet.sock`, where device plugins announce themselves.

use std::io;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::Arc;

use keelet_host::files;
use tonic::{Request, Response, Status};
use tracing::warn;

use super::error::RegistrationError;
use super::manager::DeviceManager;
use super::wire;
use super::wire::registration_server::{Registration, RegistrationServer};
use crate::plugins::{HandlerError, Plugin, PluginHandler};
use crate::transport::grpc_server;

/// Removes all sockets in `dir`, which tells running plugins to register again, and then listens there.
pub fn serve(dir: &'static str, manager: Arc<DeviceManager>) -> io::Result<()> {
    for name in files::names_in(Path::new(dir))? {
        let path = Path::new(dir).join(name);
        if path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket()) {
            files::remove_file(&path)?;
        }
    }
    let server = RegistrationServer::new(RegistrationService { dir, manager });
    grpc_server::serve(&Path::new(dir).join("kubelet.sock"), server)
}

struct RegistrationService {
    dir: &'static str,
    manager: Arc<DeviceManager>,
}

#[tonic::async_trait]
impl Registration for RegistrationService {
    async fn register(&self, request: Request<wire::RegisterRequest>) -> Result<Response<wire::Empty>, Status> {
        let wire::RegisterRequest { version, endpoint, resource_name } = request.into_inner();
        let outcome = if endpoint.contains('/') {
            Err(RegistrationError::EndpointOutsideDirectory { endpoint, dir: self.dir })
        } else {
            let socket = Path::new(self.dir).join(endpoint);
            self.manager.register_plugin(resource_name.clone(), vec![version], socket).await
        };
        if let Err(error) = outcome {
            let problem = error.to_string();
            warn!(resource = resource_name, problem, "refused a device plugin");
            return Err(Status::unknown(problem));
        }
        Ok(Response::new(wire::Empty {}))
    }
}

/// A plugin may also put its socket in `plugins_registry/`, as CSI drivers do.
#[tonic::async_trait]
impl PluginHandler for DeviceManager {
    fn plugin_type(&self) -> &'static str {
        "DevicePlugin"
    }

    async fn register(&self, plugin: Plugin) -> Result<(), HandlerError> {
        Ok(self.register_plugin(plugin.name, plugin.supported_versions, plugin.endpoint).await?)
    }
}
