//! Deletes this node's ResourceSlices of a driver that stays away, so that the scheduler stops sending pods that could not
//! start. The driver publishes them again when it returns.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::future::OptionFuture;
use http::StatusCode;
use k8s_openapi::api::resource::v1::ResourceSlice;
use serde::Deserialize;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};
use tracing::{debug, info};

use super::drivers::Plugins;
use crate::client::{ApiClient, resource_path};
use crate::flow_control::BackOff;
use crate::problems::Problem;

/// An update of a driver, or a restart of keelet, takes less than this.
const GRACE_PERIOD: Duration = Duration::from_secs(30);

#[derive(Deserialize)]
struct SliceList {
    items: Vec<Slice>,
}

#[derive(Deserialize)]
struct Slice {
    spec: SliceSpec,
}

#[derive(Deserialize)]
struct SliceSpec {
    driver: String,
}

pub async fn wipe_those_of_absent_drivers(api: ApiClient, node_name: String, mut plugins: watch::Receiver<Plugins>) {
    let of_node = format!("spec.nodeName={node_name}");
    // A driver that has slices at the start counts as one that has just been lost.
    let mut present = drivers_with_slices(&api, &of_node).await;
    let mut deadlines: BTreeMap<String, Instant> = BTreeMap::new();
    loop {
        let connected = plugins.borrow_and_update().connected_drivers();
        deadlines.extend(present.difference(&connected).map(|driver| (driver.clone(), Instant::now() + GRACE_PERIOD)));
        deadlines.retain(|driver, _| !connected.contains(driver));
        connected.iter().for_each(|driver| Problem::DriverNotPublished.clear(driver));
        present = connected;

        let next = deadlines.iter().map(|(driver, deadline)| (*deadline, driver.clone())).min();
        let due = next.map(|(deadline, driver)| async move {
            sleep_until(deadline).await;
            driver
        });
        let driver = tokio::select! {
            Ok(()) = plugins.changed() => continue,
            Some(driver) = OptionFuture::from(due) => driver,
            else => return,
        };
        match api.delete_collection(&path(&format!("{of_node},spec.driver={driver}"))).await {
            Ok(()) => {
                info!(driver, "deleted the ResourceSlices of a DRA driver that stays away");
                Problem::DriverNotPublished.clear(&driver);
                deadlines.remove(&driver);
            }
            Err(error) => {
                Problem::DriverNotPublished.report(&driver, format!("cannot delete its ResourceSlices: {error}"));
                deadlines.insert(driver, Instant::now() + GRACE_PERIOD);
            }
        }
    }
}

async fn drivers_with_slices(api: &ApiClient, selector: &str) -> BTreeSet<String> {
    let mut back_off = BackOff::new(Duration::from_secs(1), Duration::from_secs(300));
    loop {
        match api.get::<SliceList>(&path(selector)).await {
            Ok(list) => return list.items.into_iter().map(|slice| slice.spec.driver).collect(),
            // The API server has this group turned off.
            Err(error) if error.is(StatusCode::NOT_FOUND) => return BTreeSet::new(),
            Err(error) => debug!(%error, "cannot list the node's ResourceSlices"),
        }
        back_off.wait().await;
    }
}

/// The names of Nodes and of drivers are DNS names, which need no escaping.
fn path(field_selector: &str) -> String {
    format!("{}?fieldSelector={field_selector}", resource_path::collection::<ResourceSlice>())
}
