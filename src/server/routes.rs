//! The table of routes, with the kubelet's paths.

use axum::extract::State;
use axum::routing::{any, get, post};
use axum::{Json, Router};
use http::StatusCode;
use keelet_config::Feature;
use serde_json::{Value, json};

use super::state::ServerState;
use super::{checkpoint, container_logs, healthz, node_logs, own_log, pods, stats, streaming};

/// The routes of the read-only port, which has no authentication.
pub fn read_only() -> Router<ServerState> {
    healthz::routes().merge(stats::routes()).route("/pods", get(pods::list)).route("/pods/", get(pods::list))
}

/// The routes of the HTTPS API. The caller has to put authentication in front of them.
pub fn api(server: ServerState, plugin_routes: Router) -> Router {
    let exec = get(streaming::exec).post(streaming::exec);
    let attach = get(streaming::attach).post(streaming::attach);
    let port_forward = get(streaming::port_forward).post(streaming::port_forward);
    let node_logs = match server.config.kubelet.enable_system_log_handler {
        true => get(node_logs::get),
        false => any(async || (StatusCode::METHOD_NOT_ALLOWED, "logs endpoint is disabled.")),
    };
    let checkpoint = match server.config.is_enabled(Feature::ContainerCheckpoint) {
        true => post(checkpoint::create),
        false => any(async || (StatusCode::NOT_FOUND, "the feature gate ContainerCheckpoint is off")),
    };
    let debugging = [
        ("/logs/", node_logs.clone()),
        ("/logs/{*path}", node_logs),
        ("/runningpods", get(pods::list_running)),
        ("/runningpods/", get(pods::list_running)),
        ("/run/{namespace}/{pod}/{container}", post(streaming::run)),
        ("/run/{namespace}/{pod}/{uid}/{container}", post(streaming::run)),
        ("/checkpoint/{namespace}/{pod}/{container}", checkpoint),
        ("/configz", get(configz)),
        ("/keelet/log", get(own_log::get)),
        ("/containerLogs/{namespace}/{pod}/{container}", get(container_logs::get)),
        ("/exec/{namespace}/{pod}/{container}", exec.clone()),
        ("/exec/{namespace}/{pod}/{uid}/{container}", exec),
        ("/attach/{namespace}/{pod}/{container}", attach.clone()),
        ("/attach/{namespace}/{pod}/{uid}/{container}", attach),
        ("/portForward/{namespace}/{pod}", port_forward.clone()),
        ("/portForward/{namespace}/{pod}/{uid}", port_forward),
    ];
    let mut routes = read_only();
    for (path, handler) in debugging {
        routes = match server.config.kubelet.enable_debugging_handlers {
            true => routes.route(path, handler),
            false => {
                routes.route(path, any(async || (StatusCode::METHOD_NOT_ALLOWED, "Debug endpoints are disabled.")))
            }
        };
    }
    routes.fallback(async || (StatusCode::NOT_FOUND, "404 page not found\n")).with_state(server).merge(plugin_routes)
}

async fn configz(State(server): State<ServerState>) -> Json<Value> {
    Json(json!({"kubeletconfig": server.config.for_display()}))
}
