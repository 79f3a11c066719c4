//! Manages the serving certificate under `serverTLSBootstrap`: requests it for the Node's addresses, and rotates it.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use jiff::Timestamp;
use keelet_config::{Config, Feature};
use keelet_model::Node;
use tokio::sync::watch;
use tokio::time::sleep;

use super::csr::Purpose;
use super::store::Store;
use super::{csr, metrics};
use crate::client::ApiClient;
use crate::client::credentials::Identity;
use crate::problems::Problem;
use crate::supervisor;

/// The deadline is computed again this often, because the wall clock may be changed during a sleep.
const MAX_SLEEP: Duration = Duration::from_secs(60);

/// Starts the task that publishes each issued certificate. A `configured` certificate puts off the first request for as
/// long as it covers the Node's addresses and is not due.
pub fn start(
    config: &Config,
    api: ApiClient,
    mut node: watch::Receiver<Option<Node>>,
    configured: Option<Identity>,
) -> watch::Receiver<Option<Identity>> {
    let store = Store::new(&config.paths.certificates, "server");
    let node_name = config.node_name.clone();
    let allows_dns_only = config.is_enabled(Feature::AllowDNSOnlyNodeCSR);
    let (issued, receiver) = watch::channel(store.current());
    let failures = metrics::register_expiry("server", "kubelet_server_expiration_renew_errors", receiver.clone());
    let ages = metrics::register_rotation_ages();
    supervisor::spawn("serving certificate", async move {
        let jitter = fastrand::f64();
        let mut back_off = csr::BACK_OFF;
        loop {
            let hosts = subject_alt_names(&node.borrow_and_update(), allows_dns_only);
            let current = issued.borrow().clone().or_else(|| configured.clone());
            let matching = current.as_ref().filter(|current| hosts.iter().all(|host| current.hosts.contains(host)));
            let wait = matching.map(|current| current.time_until_renewal(jitter, Timestamp::now())).unwrap_or_default();
            let renewal = async {
                if hosts.is_empty() || !wait.is_zero() {
                    return sleep(if hosts.is_empty() { MAX_SLEEP } else { wait.min(MAX_SLEEP) }).await;
                }
                match csr::issue(&api, &node_name, Purpose::Serving(hosts.clone()), &store).await {
                    Ok(new) => {
                        if let Some(old) = current {
                            ages.observe(Timestamp::now().duration_since(old.not_before).as_secs_f64());
                        }
                        Problem::CertificateNotIssued.clear("the serving certificate");
                        issued.send_replace(Some(new));
                    }
                    Err(error) => {
                        Problem::CertificateNotIssued.report("the serving certificate", error);
                        failures.inc();
                    }
                }
                // The wait also follows a success, in case the new certificate is due as soon as it is issued.
                back_off.wait().await;
            };
            let addresses_change =
                async { node.wait_for(|now| subject_alt_names(now, allows_dns_only) != hosts).await.is_ok() };
            tokio::select! {
                () = renewal => {}
                true = addresses_change => {}
            }
            if !wait.is_zero() {
                back_off.reset();
            }
        }
    });
    receiver
}

/// The names and addresses to request. The list is empty while the Node has no IP address, unless DNS names alone are
/// allowed.
fn subject_alt_names(node: &Option<Node>, allows_dns_only: bool) -> Vec<String> {
    let addresses = node.iter().flat_map(|node| &node.status.addresses).map(|one| one.address.as_str());
    let canonical = |text: &str| text.parse::<IpAddr>().map_or_else(|_| text.into(), |ip| ip.to_string());
    let hosts: BTreeSet<String> = addresses.filter(|text| !text.is_empty()).map(canonical).collect();
    let is_enough = allows_dns_only || hosts.iter().any(|host| host.parse::<IpAddr>().is_ok());
    hosts.into_iter().filter(|_| is_enough).collect()
}
