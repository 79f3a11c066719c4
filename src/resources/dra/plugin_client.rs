//! The gRPC client of one DRA driver.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use tonic::Status;
use tonic::transport::Channel;

use super::checkpoint::{ClaimInfo, Device};
use super::error::Error;
use super::metrics;
use super::wire::v1 as wire;
use super::wire::v1::dra_plugin_client::DraPluginClient as V1Client;
use super::wire::v1beta1::dra_plugin_client::DraPluginClient as V1Beta1Client;
use crate::plugins::grpc;
use crate::transport::grpc_client::call_within;

const TIMEOUT: Duration = Duration::from_secs(45);
const PREPARE: &str = "NodePrepareResources";
const UNPREPARE: &str = "NodeUnprepareResources";

#[derive(Clone, Copy, PartialEq)]
pub enum Version {
    V1,
    V1Beta1,
}

#[derive(Clone)]
pub struct PluginClient {
    pub driver: String,
    pub endpoint: PathBuf,
    pub version: Version,
}

impl PluginClient {
    /// Returns the devices of each claim, in the order of `claims`. It fails unless all are prepared.
    pub async fn prepare(&self, claims: &[&ClaimInfo]) -> Result<Vec<Vec<Device>>, Error> {
        let request = wire::NodePrepareResourcesRequest { claims: claims.iter().copied().map(reference).collect() };
        let call = self.call(PREPARE, |channel| {
            call_within(TIMEOUT, request, async |request| match self.version {
                Version::V1 => V1Client::new(channel).node_prepare_resources(request).await,
                Version::V1Beta1 => V1Beta1Client::new(channel).node_prepare_resources(request).await,
            })
        });
        let results = self.results(PREPARE, claims, call.await?.claims, |result| &result.error)?;
        Ok(results.into_iter().map(|result| result.devices.into_iter().map(Device::from).collect()).collect())
    }

    pub async fn unprepare(&self, claims: &[&ClaimInfo]) -> Result<(), Error> {
        let request = wire::NodeUnprepareResourcesRequest { claims: claims.iter().copied().map(reference).collect() };
        let call = self.call(UNPREPARE, |channel| {
            call_within(TIMEOUT, request, async |request| match self.version {
                Version::V1 => V1Client::new(channel).node_unprepare_resources(request).await,
                Version::V1Beta1 => V1Beta1Client::new(channel).node_unprepare_resources(request).await,
            })
        });
        self.results(UNPREPARE, claims, call.await?.claims, |result| &result.error).map(drop)
    }

    async fn call<A, F: Future<Output = Result<A, Status>>>(
        &self,
        method: &'static str,
        send: impl FnOnce(Channel) -> F,
    ) -> Result<A, Error> {
        let began = Instant::now();
        let outcome = async { send(grpc::channel(&self.endpoint)?).await }.await;
        let version = if self.version == Version::V1 { "v1" } else { "v1beta1" };
        let path = format!("/k8s.io.kubelet.pkg.apis.dra.{version}.DRAPlugin/{method}");
        let code = outcome.as_ref().err().map_or("OK".into(), |status| format!("{:?}", status.code()));
        metrics::CALLS.with(&[&self.driver, &path, &code]).observe(began.elapsed().as_secs_f64());
        outcome.map_err(|status| Error::Call { method, driver: self.driver.clone(), message: status.message().into() })
    }

    /// Picks each claim's result from a response. A claim that the driver has passed over counts as failed.
    fn results<R>(
        &self,
        method: &'static str,
        claims: &[&ClaimInfo],
        mut by_uid: BTreeMap<String, R>,
        error_of: fn(&R) -> &String,
    ) -> Result<Vec<R>, Error> {
        let result_of = |claim: &&ClaimInfo| {
            let message = match by_uid.remove(&claim.uid) {
                Some(result) if error_of(&result).is_empty() => return Ok(result),
                Some(result) => error_of(&result).clone(),
                None => "the response has no result for it".into(),
            };
            Err(Error::Claim { method, driver: self.driver.clone(), claim: claim.name.clone(), message })
        };
        claims.iter().map(result_of).collect()
    }
}

fn reference(claim: &ClaimInfo) -> wire::Claim {
    wire::Claim { namespace: claim.namespace.clone(), uid: claim.uid.clone(), name: claim.name.clone() }
}

impl From<wire::Device> for Device {
    fn from(wire::Device { request_names, pool_name, device_name, cdi_device_ids, share_id }: wire::Device) -> Self {
        Self { pool_name, device_name, share_id, request_names, cdi_device_ids }
    }
}
