//! Authorization by webhook: a request becomes a verb on a subresource of the Node, for a SubjectAccessReview.

use http::request::Parts;
use http::{Method, StatusCode};
use serde_json::json;
use tracing::warn;

use super::reviews::ReviewClient;
use super::user::UserInfo;
use crate::server::error::HttpError;

/// The authorizer of `authorization.mode: Webhook`.
pub struct WebhookAuthorizer {
    pub node_name: String,
    pub access_reviews: ReviewClient,
    /// The gate `KubeletFineGrainedAuthz`. Without it, only `proxy` opens the routes that have two subresources.
    pub is_fine_grained: bool,
}

impl WebhookAuthorizer {
    /// Fails with 403 if the API server denies the request, and with 500 if it cannot be asked.
    pub async fn authorize(&self, user: &UserInfo, request: &Parts) -> Result<(), HttpError> {
        let verb = verb(&request.method);
        let all = subresources(request.uri.path());
        let subresources = if self.is_fine_grained { all } else { &all[all.len() - 1..] };
        let subject =
            format!("user={}, verb={verb}, resource=nodes, subresource(s)=[{}]", user.username, subresources.join(" "));
        for subresource in subresources {
            let attributes = json!({
                "verb": verb, "version": "v1", "resource": "nodes", "subresource": subresource, "name": self.node_name,
            });
            let spec = json!({
                "user": user.username, "uid": user.uid, "groups": user.groups, "extra": user.extra,
                "resourceAttributes": attributes,
            });
            match self.access_reviews.review(spec).await {
                Ok(status) if status.allowed => return Ok(()),
                Ok(_) => {}
                Err(error) => {
                    warn!(%error, subject, "cannot authorize a request");
                    return Err(HttpError::new(
                        StatusCode::INTERNAL_SERVER_ERROR,
                        format!("Authorization error ({subject})"),
                    ));
                }
            }
        }
        Err(HttpError::new(StatusCode::FORBIDDEN, format!("Forbidden ({subject})")))
    }
}

fn verb(method: &Method) -> &'static str {
    match *method {
        Method::GET => "get",
        Method::POST => "create",
        Method::PUT => "update",
        Method::PATCH => "patch",
        Method::DELETE => "delete",
        _ => "",
    }
}

/// Returns the Node's subresources that cover `path`, in the order to ask. Access to any one of them is enough.
fn subresources(path: &str) -> &'static [&'static str] {
    let mut segments = path.split('/').skip(1);
    match segments.next().unwrap_or_default() {
        "keelet" => match segments.next() {
            Some("explain") => &["pods", "proxy"],
            Some("config") => &["configz", "proxy"],
            Some("log") => &["log"],
            _ => &["proxy"],
        },
        "pods" | "runningpods" => &["pods", "proxy"],
        "healthz" => &["healthz", "proxy"],
        "configz" => &["configz", "proxy"],
        "stats" => &["stats"],
        "metrics" => &["metrics"],
        "logs" => &["log"],
        "checkpoint" => &["checkpoint"],
        _ => &["proxy"],
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use serde_json::Value;

    use super::*;
    use crate::client::fake;

    /// Returns the outcome and the specs of the reviews. The API server replies with `code` and allows `granted`.
    async fn authorize(method: &str, path: &str, code: u16, granted: &str) -> (Result<(), HttpError>, Vec<Value>) {
        let (api, mut server) = fake::start();
        let access_reviews = ReviewClient::for_access(api, Duration::ZERO, Duration::ZERO);
        let authorizer = WebhookAuthorizer { node_name: "n".into(), access_reviews, is_fine_grained: true };
        let user = json!({"username": "ada", "uid": "1", "groups": ["team"], "extra": {"scope": ["x"]}});
        let user = serde_json::from_value(user).unwrap();
        let (request, ()) = http::Request::builder().method(method).uri(path).body(()).unwrap().into_parts();
        let reply = async {
            let mut specs = Vec::new();
            while let Some(call) = server.within(Duration::from_secs(1)).await {
                let spec = call.body["spec"].clone();
                let allowed = spec["resourceAttributes"]["subresource"] == granted;
                call.reply(code, json!({"status": {"allowed": allowed}})).await;
                specs.push(spec);
            }
            specs
        };
        tokio::join!(authorizer.authorize(&user, &request), reply)
    }

    #[tokio::test(start_paused = true)]
    async fn each_route_is_authorized_by_the_kubelets_verb_and_subresources() {
        for (method, path, verb, subresources) in [
            ("GET", "/pods", "get", "pods proxy"),
            ("GET", "/runningpods/", "get", "pods proxy"),
            ("GET", "/healthz/ping", "get", "healthz proxy"),
            ("GET", "/configz", "get", "configz proxy"),
            ("POST", "/stats/summary?only_cpu_and_memory=true", "create", "stats"),
            ("GET", "/metrics/cadvisor", "get", "metrics"),
            ("GET", "/logs/syslog", "get", "log"),
            ("GET", "/keelet/explain/pod/ns/p", "get", "pods proxy"),
            ("GET", "/keelet/config/c", "get", "configz proxy"),
            ("GET", "/keelet/log", "get", "log"),
            ("POST", "/checkpoint/ns/pod/c", "create", "checkpoint"),
            ("GET", "/containerLogs/ns/pod/c", "get", "proxy"),
            ("POST", "/exec/metrics/pod/c", "create", "proxy"),
            ("GET", "/attach/ns/pod/c", "get", "proxy"),
            ("POST", "/portForward/ns/pod", "create", "proxy"),
            ("POST", "/run/ns/pod/c", "create", "proxy"),
            ("PUT", "/metrics-of-others", "update", "proxy"),
            ("PATCH", "/", "patch", "proxy"),
            ("DELETE", "/", "delete", "proxy"),
            ("HEAD", "/", "", "proxy"),
        ] {
            let (outcome, specs) = authorize(method, path, 201, "nothing").await;
            let spec_for = |subresource| {
                let attributes = json!({
                    "verb": verb, "version": "v1", "resource": "nodes", "subresource": subresource, "name": "n",
                });
                json!({
                    "user": "ada", "uid": "1", "groups": ["team"], "extra": {"scope": ["x"]},
                    "resourceAttributes": attributes,
                })
            };
            assert_eq!(specs, subresources.split(' ').map(spec_for).collect::<Vec<_>>(), "{method} {path}");
            let message = format!("Forbidden (user=ada, verb={verb}, resource=nodes, subresource(s)=[{subresources}])");
            assert_eq!(outcome, Err(HttpError::new(StatusCode::FORBIDDEN, message)));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn the_first_subresource_that_is_allowed_decides() {
        for (granted, reviews) in [("pods", 1), ("proxy", 2)] {
            let (outcome, specs) = authorize("GET", "/pods", 201, granted).await;
            assert_eq!((outcome, specs.len()), (Ok(()), reviews));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_review_that_fails_allows_nothing() {
        let (outcome, _) = authorize("GET", "/pods", 403, "pods").await;
        assert_eq!(outcome.unwrap_err().status, StatusCode::INTERNAL_SERVER_ERROR);
    }
}
