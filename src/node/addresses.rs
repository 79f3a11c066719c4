//! Finds the node's addresses from `--node-ip`, its name or its default route, or leaves them to a cloud controller.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use keelet_config::Config;
use keelet_host::blocking;
use keelet_host::network::{addresses, resolver};
use keelet_model::{NodeAddress, one_of_each_family};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::info;

use crate::problems::Problem;
use crate::supervisor;

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);

/// Why the node's address is unknown. It can be compared, so that a repeated failure is logged only once.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
enum Error {
    #[error("{0}")]
    ReadNetwork(String),
    #[error("--node-ip: {0} is loopback, link-local or on no interface")]
    UnusableNodeIp(IpAddr),
    #[error("neither its name nor a default route leads to one; give --node-ip")]
    NotFound,
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::ReadNetwork(error.to_string())
    }
}

/// Publishes the addresses that the machine itself can tell, and returns after the first attempt. An address that was
/// found is kept for as long as an interface has it.
pub async fn monitor(config: Arc<Config>) -> watch::Receiver<Vec<IpAddr>> {
    let (sender, mut receiver) = watch::channel(Vec::new());
    supervisor::spawn("node addresses", async move {
        let mut last = None;
        loop {
            let known = sender.borrow().clone();
            let found = find(&config, &known).await;
            if last.as_ref() != Some(&found) {
                Problem::NodeAddressUnknown.set("", found.as_ref().err());
                found.iter().for_each(|ips| info!(?ips, "the node's own addresses"));
                sender.send_replace(found.clone().unwrap_or(known));
            }
            last = Some(found);
            sleep(config.kubelet.node_status_update_frequency.0).await;
        }
    });
    drop(receiver.changed().await);
    receiver
}

async fn find(config: &Config, known: &[IpAddr]) -> Result<Vec<IpAddr>, Error> {
    let given = &config.options.node_ip;
    let name = config.node_name.as_str();
    let local: Vec<IpAddr> = blocking(addresses::reachable).await?.into_iter().map(|(_, ip)| ip).collect();
    if given.iter().any(|ip| !ip.is_unspecified()) {
        return match given.iter().find(|ip| !local.contains(ip)) {
            Some(ip) => Err(Error::UnusableNodeIp(*ip)),
            None => Ok(given.clone()),
        };
    }
    if given.is_empty() && config.options.cloud_provider.is_some() {
        return Ok(Vec::new());
    }
    if let Some(ip) = name.parse().ok().or(known.iter().copied().find(|ip| local.contains(ip))) {
        return Ok(vec![ip]);
    }

    let named = timeout(LOOKUP_TIMEOUT, resolver::resolve(name, 0)).await.into_iter().flatten().flatten();
    let mut candidates: Vec<IpAddr> = named.map(|address| address.ip()).filter(|ip| local.contains(ip)).collect();
    if candidates.is_empty() {
        for ipv6 in [false, true] {
            candidates.extend(blocking(move || addresses::of_default_route(ipv6)).await?);
        }
    }
    match one_of_each_family(&candidates, given.first()).first() {
        Some(ip) => Ok(vec![*ip]),
        None => Err(Error::NotFound),
    }
}

/// The addresses for the Node's status. Returns `None` if the stored ones should stay, because a cloud controller owns
/// them or the machine has found none.
pub fn to_report(config: &Config, host_ips: &[IpAddr], stored: &[NodeAddress]) -> Option<Vec<NodeAddress>> {
    if !stored.is_empty() && (host_ips.is_empty() || config.options.cloud_provider.is_some()) {
        return None;
    }
    let entry = |kind: &str, address: String| NodeAddress { r#type: kind.into(), address };
    let internal = host_ips.iter().map(|ip| entry("InternalIP", ip.to_string()));
    Some(internal.chain([entry("Hostname", config.node_name.clone())]).collect())
}
