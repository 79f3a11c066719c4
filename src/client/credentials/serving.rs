//! The serving certificate under `serverTLSBootstrap`: requested for the Node's addresses, and renewed.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use jiff::Timestamp;
use keelet_config::Config;
use keelet_model::Node;
use tokio::sync::watch;
use tokio::time::sleep;
use tracing::warn;

use super::request::Purpose;
use super::store::Store;
use super::{Identity, metrics, request};
use crate::client::ApiClient;
use crate::supervisor;

/// The clock may be set while we wait.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

/// Publishes the issued certificate. Until there is one, `given` puts off the first request for as long as it serves.
pub fn keep(
    config: &Config,
    api: ApiClient,
    mut node: watch::Receiver<Option<Node>>,
    given: Option<Identity>,
) -> watch::Receiver<Option<Identity>> {
    let store = Store::new(&config.paths.certificates, "server");
    let node_name = config.node_name.clone();
    let names_suffice = config.kubelet.feature_gates.get("AllowDNSOnlyNodeCSR") == Some(&true);
    let (issued, receiver) = watch::channel(store.current());
    let failures = metrics::of_renewal("server", "kubelet_server_expiration_renew_errors", receiver.clone());
    let ages = metrics::serving_ages();
    supervisor::spawn("serving certificate", async move {
        let luck = fastrand::f64();
        let mut back_off = request::BACK_OFF;
        loop {
            let hosts = hosts_of(&node.borrow_and_update(), names_suffice);
            let held = issued.borrow().clone().or_else(|| given.clone());
            let fitting = held.as_ref().filter(|held| hosts.iter().all(|host| held.hosts.contains(host)));
            let wait = fitting.map(|held| held.time_until_renewal(luck, Timestamp::now())).unwrap_or_default();
            let renewal = async {
                if hosts.is_empty() || !wait.is_zero() {
                    return sleep(if hosts.is_empty() { LONGEST_SLEEP } else { wait.min(LONGEST_SLEEP) }).await;
                }
                match request::issue(&api, &node_name, Purpose::Serving(hosts.clone()), &store).await {
                    Ok(new) => {
                        held.inspect(|old| ages.observe(Timestamp::now().duration_since(old.not_before).as_secs_f64()));
                        issued.send_replace(Some(new));
                    }
                    Err(error) => {
                        warn!(%error, "cannot get a serving certificate");
                        failures.inc();
                    }
                }
                // Also after a success, in case the signer's certificates are due at once.
                back_off.wait().await;
            };
            let addresses_change = async { node.wait_for(|now| hosts_of(now, names_suffice) != hosts).await.is_ok() };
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

/// Empty while the Node lacks an address that a certificate needs.
fn hosts_of(node: &Option<Node>, names_suffice: bool) -> Vec<String> {
    let addresses = node.iter().flat_map(|node| &node.status.addresses).map(|one| one.address.as_str());
    let canonical = |text: &str| text.parse::<IpAddr>().map_or_else(|_| text.into(), |ip| ip.to_string());
    let hosts: BTreeSet<String> = addresses.filter(|text| !text.is_empty()).map(canonical).collect();
    let is_enough = names_suffice || hosts.iter().any(|host| host.parse::<IpAddr>().is_ok());
    hosts.into_iter().filter(|_| is_enough).collect()
}
