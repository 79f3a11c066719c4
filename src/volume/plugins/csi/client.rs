//! Calls the Node service of a CSI driver, and records how each call ends.

use std::path::PathBuf;

use tokio::time::Instant;
use tonic::transport::Channel;
use tonic::{Code, Status};

use super::proto;
use super::proto::node_client::NodeClient;
use crate::plugins::grpc;
use crate::transport::grpc_client::MAX_RESPONSE_BYTES;
use crate::volume::metrics;

/// A capability of a driver's Node service.
pub type NodeCapability = proto::node_service_capability::rpc::Type;

/// A call that the driver has refused, or that has not reached it.
#[derive(Debug, thiserror::Error)]
#[error("{method} of CSI driver {driver} failed with {code:?}: {message}")]
pub struct CsiCallError {
    driver: String,
    method: &'static str,
    code: Code,
    message: String,
}

impl CsiCallError {
    /// Whether the driver may have done the work, or may yet do it.
    pub fn is_uncertain(&self) -> bool {
        matches!(
            self.code,
            Code::Cancelled | Code::DeadlineExceeded | Code::Unavailable | Code::ResourceExhausted | Code::Aborted
        )
    }

    pub fn is_already_exists(&self) -> bool {
        self.code == Code::AlreadyExists
    }

    /// Whether an expansion to this size can never succeed.
    pub fn is_infeasible(&self) -> bool {
        matches!(self.code, Code::InvalidArgument | Code::OutOfRange | Code::NotFound)
    }
}

/// The way to one registered driver.
#[derive(Clone)]
pub struct CsiClient {
    pub driver: String,
    pub socket: PathBuf,
}

/// Defines a method for each call, which goes through [`CsiClient::call`] to the generated client.
macro_rules! node_calls {
    ($($function:ident: $method:ident($request:ident) -> $response:ident;)*) => {$(
        pub async fn $function(&self, request: proto::$request) -> Result<proto::$response, CsiCallError> {
            let send = |channel, request| async move { node_client(channel).$function(request).await };
            self.call(stringify!($method), request, send).await
        }
    )*};
}

impl CsiClient {
    node_calls! {
        node_get_info: NodeGetInfo(NodeGetInfoRequest) -> NodeGetInfoResponse;
        node_get_capabilities: NodeGetCapabilities(NodeGetCapabilitiesRequest) -> NodeGetCapabilitiesResponse;
        node_stage_volume: NodeStageVolume(NodeStageVolumeRequest) -> NodeStageVolumeResponse;
        node_unstage_volume: NodeUnstageVolume(NodeUnstageVolumeRequest) -> NodeUnstageVolumeResponse;
        node_publish_volume: NodePublishVolume(NodePublishVolumeRequest) -> NodePublishVolumeResponse;
        node_unpublish_volume: NodeUnpublishVolume(NodeUnpublishVolumeRequest) -> NodeUnpublishVolumeResponse;
        node_expand_volume: NodeExpandVolume(NodeExpandVolumeRequest) -> NodeExpandVolumeResponse;
        node_get_volume_stats: NodeGetVolumeStats(NodeGetVolumeStatsRequest) -> NodeGetVolumeStatsResponse;
    }

    pub async fn capabilities(&self) -> Result<Vec<NodeCapability>, CsiCallError> {
        let response = self.node_get_capabilities(proto::NodeGetCapabilitiesRequest {}).await?;
        let listed = response.capabilities.into_iter().filter_map(|capability| capability.r#type);
        Ok(listed.map(|proto::node_service_capability::Type::Rpc(rpc)| rpc.r#type()).collect())
    }

    async fn call<Q, A, F>(
        &self,
        method: &'static str,
        request: Q,
        send: impl FnOnce(Channel, tonic::Request<Q>) -> F,
    ) -> Result<A, CsiCallError>
    where
        F: Future<Output = Result<tonic::Response<A>, Status>>,
    {
        let started = Instant::now();
        let outcome = grpc::call(&self.socket, request, send).await;
        let code = outcome.as_ref().map_or_else(Status::code, |_| Code::Ok);
        metrics::csi_call(&self.driver, &format!("/csi.v1.Node/{method}"), started, code);
        outcome.map_err(|status| CsiCallError {
            driver: self.driver.clone(),
            method,
            // A status with a cause comes from a broken connection, which says nothing of what the driver has done.
            code: if std::error::Error::source(&status).is_some() { Code::Unavailable } else { status.code() },
            message: status.message().into(),
        })
    }
}

fn node_client(channel: Channel) -> NodeClient<Channel> {
    NodeClient::new(channel).max_decoding_message_size(MAX_RESPONSE_BYTES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_call_that_finds_no_socket_is_uncertain() {
        let scratch = tempfile::tempdir().unwrap();
        let client = CsiClient { driver: "d".into(), socket: scratch.path().join("csi.sock") };
        let error = client.capabilities().await.unwrap_err();
        assert!(error.is_uncertain());
        assert!(
            error.to_string().starts_with("NodeGetCapabilities of CSI driver d failed with Unavailable: "),
            "{error}"
        );
    }
}
