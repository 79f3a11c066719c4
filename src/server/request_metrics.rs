//! Counts and times the requests to the HTTPS API and the read-only port.

use axum::extract::{MatchedPath, Request, State};
use axum::middleware::Next;
use axum::response::Response;
use http::Method;

use crate::metrics::{Counter, Gauge, Histogram};

const LABELS: &[&str] = &["method", "path", "server_type", "long_running"];
static REQUESTS: Counter = Counter::new("kubelet_http_requests_total", "Requests", LABELS);
static IN_FLIGHT: Gauge = Gauge::new("kubelet_http_inflight_requests", "Requests that have no response yet", LABELS);
static DURATIONS: Histogram =
    Histogram::new("kubelet_http_requests_duration_seconds", "The times until a response began", LABELS);

/// A request is dropped when its client goes, and then has to leave the gauge too.
struct InFlight(prometheus::Gauge);

impl Drop for InFlight {
    fn drop(&mut self) {
        self.0.dec();
    }
}

/// The middleware. Its labels come from the route and from a fixed list, so that no client can add a series.
pub async fn record(State(server_type): State<&'static str>, request: Request, next: Next) -> Response {
    let known_methods = [Method::GET, Method::HEAD, Method::POST, Method::PUT, Method::PATCH, Method::DELETE];
    let method = known_methods.iter().find(|method| *method == request.method()).map_or("other", Method::as_str);
    let route =
        request.extensions().get::<MatchedPath>().map_or("other", |route| route.as_str().trim_start_matches('/'));
    let path = if route.starts_with("metrics/") { route } else { route.split('/').next().unwrap_or_default() };
    let is_long_running = ["exec", "attach", "portForward"].contains(&path);
    let labels = [method, path, server_type, if is_long_running { "true" } else { "false" }];
    REQUESTS.with(&labels).inc();
    let in_flight = InFlight(IN_FLIGHT.with(&labels));
    in_flight.0.inc();
    let _timer = DURATIONS.with(&labels).start_timer();
    next.run(request).await
}
