//! Settles which Kubernetes release the node is, once the API server answers, and stores that choice.

use std::sync::Arc;

use http::StatusCode;
use keelet_config::{Config, Release};
use keelet_host::blocking;
use keelet_model::Node;
use tokio::sync::watch;
use tracing::{debug, info};

use super::context::NodeContext;
use crate::client::Error;
use crate::flow_control::BackOff;
use crate::problems::Problem;

/// Returns once the release is settled. The Node must not be written before, since it tells what the last agent was.
pub async fn settle(context: &NodeContext) {
    let mut back_off = BackOff::for_api();
    let release = loop {
        match choose(context).await {
            Ok(release) => break release,
            Err(error) => debug!(%error, "cannot settle the release yet"),
        }
        back_off.wait().await;
    };
    context.config.emulation.settle(release);
    info!(%release, "behaving as this Kubernetes release");
}

async fn choose(context: &NodeContext) -> Result<Release, Error> {
    let config = &context.config;
    // The Node is read first. An API server that has just started refuses both requests, which then come again.
    let wanted = match config.emulation.wanted {
        Some(wanted) => Some(wanted),
        None => reported_by_node(context).await?,
    };
    let server = match context.api.server_release().await {
        Err(error) if error.is(StatusCode::FORBIDDEN) || error.is(StatusCode::NOT_FOUND) => None,
        other => other?,
    };
    let mut release = wanted.or(server).unwrap_or(Release::OLDEST);
    if let Some(server) = server.filter(|server| *server < release) {
        let message =
            format!("The node is {server} and not {release}, because it must not be newer than the API server");
        context.events.warning("ReleaseHeldBack", message);
        release = server;
    }
    // A release that would refuse this node at its next start is not taken.
    if !context.is_cgroup_v2 && config.fails_on_cgroup_v1(release) {
        let message = format!(
            "The node is {} and not {release}, which refuses cgroup v1; boot it with v2, or set failCgroupV1: false",
            Release::OLDEST
        );
        context.events.warning("ReleaseHeldBack", message);
        release = Release::OLDEST;
    }
    Ok(release)
}

async fn reported_by_node(context: &NodeContext) -> Result<Option<Release>, Error> {
    match context.api.get::<Node>(&context.node_path()).await {
        Err(error) if error.is(StatusCode::NOT_FOUND) => Ok(None),
        node => Ok(Release::nearest_to(&node?.status.node_info.kubelet_version)),
    }
}

/// Stores the settled release once its configuration is last-known-good, so that a rollback also undoes the release.
pub async fn store(config: Arc<Config>, mut last_known_good: watch::Receiver<Arc<Config>>) {
    if last_known_good.wait_for(|good| Arc::ptr_eq(good, &config)).await.is_ok()
        && let Err(error) = blocking(move || config.emulation.store(&config.paths.root)).await
    {
        Problem::StateNotSaved.report("the node's release", error);
    }
}
