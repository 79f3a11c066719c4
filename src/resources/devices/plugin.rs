//! Calls to one device plugin.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use http::uri::PathAndQuery;
use prost::Message;
use tonic::Status;
use tonic::transport::{Channel, Endpoint};

use super::wire;
use crate::runtime::unary;

const TIMEOUT: Duration = Duration::from_secs(30);

macro_rules! method {
    ($name:literal) => {
        concat!("/v1beta1.DevicePlugin/", $name)
    };
}

#[derive(Clone)]
pub struct Plugin {
    channel: Channel,
    options: wire::Options,
    /// Held from the choice of devices until they are recorded.
    pub turn: Arc<tokio::sync::Mutex<()>>,
}

impl Plugin {
    pub async fn connect(socket: &Path) -> Result<Self, String> {
        let endpoint =
            Endpoint::from_shared(format!("unix://{}", socket.display())).map_err(|error| error.to_string())?;
        let mut plugin =
            Self { channel: endpoint.connect_lazy(), options: wire::Options::default(), turn: Arc::default() };
        plugin.options = plugin.call(method!("GetDevicePluginOptions"), wire::Nothing {}).await?;
        Ok(plugin)
    }

    async fn call<A: Message + Default + 'static>(
        &self,
        path: &'static str,
        question: impl Message + 'static,
    ) -> Result<A, String> {
        let answer = unary(self.channel.clone(), path, question, TIMEOUT).await;
        answer.map_err(|status| {
            format!("the plugin's {} failed: {}", path.trim_start_matches(method!("")), status.message())
        })
    }

    /// Tells each list of devices. Returns why there are no more.
    pub async fn watch(&self, tell: impl Fn(Vec<wire::Device>)) -> String {
        let follow = async {
            let mut client = tonic::client::Grpc::new(self.channel.clone());
            client.ready().await.map_err(|error| Status::unavailable(error.to_string()))?;
            let path = PathAndQuery::from_static(method!("ListAndWatch"));
            let codec = tonic_prost::ProstCodec::default();
            let mut lists =
                client.server_streaming(tonic::Request::new(wire::Nothing {}), path, codec).await?.into_inner();
            while let Some(wire::Devices { all }) = lists.message().await? {
                tell(all);
            }
            Ok::<_, Status>(())
        };
        follow.await.map_or_else(|status| status.message().into(), |()| "it ended its list".into())
    }

    pub async fn preferred(&self, terms: &wire::choice::Terms) -> Result<Vec<String>, String> {
        if !self.options.has_preferences {
            return Ok(Vec::new());
        }
        let question = wire::Choice { all: vec![terms.clone()] };
        let answer: wire::IdsByContainer = self.call(method!("GetPreferredAllocation"), question).await?;
        Ok(answer.all.into_iter().next().unwrap_or_default().all)
    }

    pub async fn allocate(&self, ids: Vec<String>) -> Result<wire::Allocation, String> {
        let question = wire::IdsByContainer { all: vec![wire::Ids { all: ids }] };
        let answer: wire::Allocations = self.call(method!("Allocate"), question).await?;
        answer.all.into_iter().next().ok_or_else(|| "the plugin's Allocate returned nothing".into())
    }

    pub async fn pre_start(&self, ids: Vec<String>) -> Result<(), String> {
        match self.options.wants_pre_start {
            true => self.call::<wire::Nothing>(method!("PreStartContainer"), wire::Ids { all: ids }).await.map(drop),
            false => Ok(()),
        }
    }
}
