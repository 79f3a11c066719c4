//! The gRPC client of one device plugin.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Response, Status};

use super::error::{AllocateError, CallError, RegistrationError};
use super::wire;
use super::wire::device_plugin_client::DevicePluginClient;
use crate::transport::grpc_client::{MAX_RESPONSE_BYTES, call_within};

const TIMEOUT: Duration = Duration::from_secs(30);

/// A connection to a plugin. Clones share the connection and the lock.
#[derive(Clone)]
pub struct PluginClient {
    channel: Channel,
    options: wire::DevicePluginOptions,
    /// Held from the choice of devices until they are recorded, so that two containers do not choose the same ones.
    pub allocation_lock: Arc<Mutex<()>>,
}

impl PluginClient {
    /// Connects, and asks the plugin which of the optional calls it wants.
    pub async fn connect(socket: &Path) -> Result<Self, RegistrationError> {
        let channel = Endpoint::from_shared(format!("unix://{}", socket.display()))?.connect_lazy();
        let mut client = unary_client(&channel);
        let options =
            call("GetDevicePluginOptions", wire::Empty {}, |request| client.get_device_plugin_options(request)).await?;
        Ok(Self { channel, options, allocation_lock: Arc::default() })
    }

    /// Passes each list of devices to `on_list`, until the plugin ends the stream or fails.
    pub async fn list_and_watch(&self, on_list: impl Fn(Vec<wire::Device>)) -> Result<(), Status> {
        let mut client = DevicePluginClient::new(self.channel.clone());
        let mut responses = client.list_and_watch(wire::Empty {}).await?.into_inner();
        while let Some(response) = responses.message().await? {
            on_list(response.devices);
        }
        Ok(())
    }

    /// Returns the ids of the devices that the plugin prefers, or none if it does not offer this call.
    pub async fn get_preferred_allocation(
        &self,
        candidates: &wire::ContainerPreferredAllocationRequest,
    ) -> Result<Vec<String>, CallError> {
        if !self.options.get_preferred_allocation_available {
            return Ok(Vec::new());
        }
        let mut client = unary_client(&self.channel);
        let request = wire::PreferredAllocationRequest { container_requests: vec![candidates.clone()] };
        let response =
            call("GetPreferredAllocation", request, |request| client.get_preferred_allocation(request)).await?;
        Ok(response.container_responses.into_iter().next().unwrap_or_default().device_i_ds)
    }

    /// Returns what a container needs in order to use these devices.
    pub async fn allocate(&self, devices_ids: Vec<String>) -> Result<wire::ContainerAllocateResponse, AllocateError> {
        let mut client = unary_client(&self.channel);
        let request =
            wire::AllocateRequest { container_requests: vec![wire::ContainerAllocateRequest { devices_ids }] };
        let response = call("Allocate", request, |request| client.allocate(request)).await?;
        response.container_responses.into_iter().next().ok_or(AllocateError::EmptyResponse)
    }

    /// Lets the plugin prepare the devices for a container's start, if it has asked for that.
    pub async fn pre_start_container(&self, devices_ids: Vec<String>) -> Result<(), CallError> {
        if !self.options.pre_start_required {
            return Ok(());
        }
        let mut client = unary_client(&self.channel);
        let request = wire::PreStartContainerRequest { devices_ids };
        call("PreStartContainer", request, |request| client.pre_start_container(request)).await.map(drop)
    }
}

fn unary_client(channel: &Channel) -> DevicePluginClient<Channel> {
    DevicePluginClient::new(channel.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES)
}

/// Makes a unary call with a deadline, and names the method in its error.
async fn call<Q, A, F>(method: &'static str, message: Q, send: impl FnOnce(Request<Q>) -> F) -> Result<A, CallError>
where
    F: Future<Output = Result<Response<A>, Status>>,
{
    call_within(TIMEOUT, message, send).await.map_err(|status| CallError { method, message: status.message().into() })
}
