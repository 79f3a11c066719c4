//! `/keelet/config/NAME`, which tells `kubectl keelet config diff` what a ConfigMap would change on this node. It changes
//! nothing.

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::routing::get;
use axum::{Json, Router};
use keelet_config::flags::Flags;
use keelet_config::{Config, FieldChange};
use keelet_host::blocking;
use keelet_model::names::is_dns_subdomain;
use serde::Serialize;

use super::source::{self, DesiredConfig};
use crate::client::ApiClient;

struct Differ {
    flags: Flags,
    active: Arc<Config>,
    api: ApiClient,
}

/// The field names are the keys of `kubectl keelet config diff -o json`, which scripts read.
#[derive(Default, Serialize)]
struct Diff {
    /// Why the node would not use the ConfigMap. If there is any, the other lists are empty.
    refusals: Vec<String>,
    warnings: Vec<String>,
    changes: Vec<FieldChange>,
}

/// The caller has to put authentication in front of it.
pub fn diff_route(flags: Flags, active: Arc<Config>, api: ApiClient) -> Router {
    Router::new().route("/keelet/config/{name}", get(diff)).with_state(Arc::new(Differ { flags, active, api }))
}

async fn diff(State(differ): State<Arc<Differ>>, Path(name): Path<String>) -> Json<Diff> {
    let refused = |refusal: &str| Json(Diff { refusals: vec![refusal.into()], ..Diff::default() });
    if differ.active.options.dynamic_config_dir.is_none() {
        return refused("the node runs without --dynamic-config-dir");
    }
    if !is_dns_subdomain(&name) {
        return refused("that is not the name of a ConfigMap");
    }
    let checkpoint = match source::read_once(&differ.api, &name).await {
        DesiredConfig::Found(checkpoint) => checkpoint,
        DesiredConfig::Unusable(_, error) => return refused(&error.message),
        DesiredConfig::Local => return Json(Diff::default()),
    };
    let compare = move || match checkpoint.load(&differ.flags) {
        Ok(next) => {
            Diff { changes: differ.active.changes_to(&next), warnings: next.overlay_warnings, refusals: Vec::new() }
        }
        Err(error) => Diff { refusals: error.each().collect(), ..Diff::default() },
    };
    Json(blocking(compare).await)
}
