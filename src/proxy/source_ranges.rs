//! Finds the Services whose `loadBalancerSourceRanges` shut out a whole IP family, for `keelet doctor`.

use k8s_openapi::api::core::v1 as core;
use keelet_host::network::ip_family::IpFamily;
use serde::Deserialize;

use super::informers::Lenient;
use super::model::Service;
use crate::client::{ApiClient, Error, resource_path};

/// Returns each Service that has a load balancer IP in a family in which its source ranges admit nobody, with the
/// name of that family.
pub async fn families_blocked_by_source_ranges(api: &ApiClient) -> Result<Vec<(String, &'static str)>, Error> {
    #[derive(Deserialize)]
    struct List {
        items: Vec<Lenient<Service>>,
    }
    let path = format!("{}?fieldSelector=spec.type%3DLoadBalancer", resource_path::collection::<core::Service>());
    let list: List = api.get(&path).await?;
    let mut blocked = Vec::new();
    for (name, service) in list.items.into_iter().filter_map(|Lenient(name, read)| Some((name, read.ok()??))) {
        let is_blocked = |family: &IpFamily| {
            service.load_balancer_ips.iter().any(|ip| family.has(*ip))
                && service.allowed_sources(*family) == Some(Vec::new())
        };
        blocked.extend(IpFamily::BOTH.into_iter().filter(is_blocked).map(|family| (name.to_string(), family.name())));
    }
    Ok(blocked)
}
