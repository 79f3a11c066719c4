//! Calls to a CSI driver's socket.

use std::path::{Path, PathBuf};
use std::time::Duration;

use prost::Message;
use tokio::time::Instant;
use tonic::transport::Endpoint;
use tonic::{Code, Status};

use crate::runtime::unary;
use crate::volume::metrics;

const DEADLINE: Duration = Duration::from_secs(120);

/// The messages of `proto/csi.proto` and `proto/registration.proto`.
pub mod wire {
    use std::fmt;

    include!(concat!(env!("OUT_DIR"), "/csi.v1.rs"));
    include!(concat!(env!("OUT_DIR"), "/pluginregistration.rs"));

    /// These hold Secrets and tokens.
    macro_rules! opaque {
        ($($name:ident),*) => {$(
            impl fmt::Debug for $name {
                fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
                    out.debug_struct(stringify!($name)).field("handle", &self.handle).finish_non_exhaustive()
                }
            }
        )*};
    }
    opaque!(Stage, Publish, Expand);
}

#[derive(Debug, thiserror::Error)]
#[error("{method} of CSI driver {driver} failed with {code:?}: {message}")]
pub struct Failure {
    driver: String,
    method: &'static str,
    code: Code,
    message: String,
}

impl Failure {
    /// Whether the driver may have done the work, or may yet do it.
    pub fn is_uncertain(&self) -> bool {
        matches!(
            self.code,
            Code::Cancelled | Code::DeadlineExceeded | Code::Unavailable | Code::ResourceExhausted | Code::Aborted
        )
    }

    pub fn is_already_done(&self) -> bool {
        self.code == Code::AlreadyExists
    }

    /// Whether an expansion to this size can never succeed.
    pub fn is_infeasible(&self) -> bool {
        matches!(self.code, Code::InvalidArgument | Code::OutOfRange | Code::NotFound)
    }
}

#[derive(Clone)]
pub struct Client {
    pub driver: String,
    pub socket: PathBuf,
}

impl Client {
    /// `path` is as in `/csi.v1.Node/NodeGetInfo`.
    pub async fn call<A: Message + Default + 'static>(
        &self,
        path: &'static str,
        question: impl Message + 'static,
    ) -> Result<A, Failure> {
        let started = Instant::now();
        let outcome = call(&self.socket, path, question).await;
        metrics::csi_call(&self.driver, path, started, outcome.as_ref().map_or_else(Status::code, |_| Code::Ok));
        outcome.map_err(|status| Failure {
            driver: self.driver.clone(),
            method: path.rsplit('/').next().unwrap_or(path),
            // Only a status that the driver sent has no cause. A broken connection proves nothing.
            code: if std::error::Error::source(&status).is_some() { Code::Unavailable } else { status.code() },
            message: status.message().into(),
        })
    }

    pub async fn abilities(&self) -> Result<Vec<wire::Ability>, Failure> {
        let list: wire::Abilities = self.call("/csi.v1.Node/NodeGetCapabilities", wire::Nothing {}).await?;
        Ok(list.entries.iter().filter_map(|entry| entry.call).map(|call| call.ability()).collect())
    }
}

/// Each call has a connection of its own, so an idle driver costs nothing and a restarted one needs no care.
pub async fn call<A: Message + Default + 'static>(
    socket: &Path,
    path: &'static str,
    question: impl Message + 'static,
) -> Result<A, Status> {
    let endpoint = Endpoint::from_shared(format!("unix://{}", socket.display()));
    let endpoint = endpoint.map_err(|error| Status::unavailable(error.to_string()))?;
    unary(endpoint.origin(http::Uri::from_static("http://localhost")).connect_lazy(), path, question, DEADLINE).await
}
