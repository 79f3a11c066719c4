//! Who is asking, and whether they may. It comes before routing, so that strangers learn nothing.

mod reviews;
mod x509;

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use http::header::AUTHORIZATION;
use http::request::Parts;
use http::{Method, StatusCode};
use keelet_config::{AuthorizationMode, Config, Error};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tracing::{debug, warn};

use self::reviews::Reviews;
use crate::client::ApiClient;
use crate::flow_control::RateLimiter;
use crate::transport::http_server::ClientChain;

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
struct User {
    username: String,
    uid: String,
    groups: Vec<String>,
    extra: BTreeMap<String, Vec<String>>,
}

pub struct Guard {
    node_name: String,
    authorities: Option<x509::Authorities>,
    tokens: Option<Reviews>,
    admits_anonymous: bool,
    /// `None` if everyone who gets in may do everything.
    access: Option<Reviews>,
}

impl Guard {
    pub fn new(config: &Config, api: &ApiClient) -> Result<Self, Error> {
        let kubelet = &config.kubelet;
        let who = &kubelet.authentication;
        let what = &kubelet.authorization;
        let asks_for_access = what.mode == AuthorizationMode::Webhook;
        if api.is_standalone() && (who.webhook.enabled || asks_for_access) {
            let remedy = "set authentication.webhook.enabled: false and authorization.mode: AlwaysAllow";
            return Err(Error::new("--kubeconfig", format!("webhooks need an API server; give one, or {remedy}")));
        }
        if who.anonymous.enabled && !asks_for_access && !kubelet.address.is_loopback() {
            warn!(port = kubelet.port, "anyone who reaches this port controls every pod; turn anonymous access off");
        }
        // Each has a rate of its own, so that a flood of bad tokens starves neither pods nor known users.
        let own_api = || api.throttled_by(RateLimiter::new(kubelet.kube_api_qps, kubelet.kube_api_burst));
        let allowed = what.webhook.cache_authorized_ttl.0;
        let denied = what.webhook.cache_unauthorized_ttl.0;
        Ok(Self {
            node_name: config.node_name.clone(),
            authorities: x509::Authorities::load(&who.x509.client_ca_file)?,
            tokens: who.webhook.enabled.then(|| Reviews::of_tokens(own_api(), who.webhook.cache_ttl.0)),
            admits_anonymous: who.anonymous.enabled,
            access: asks_for_access.then(|| Reviews::of_access(own_api(), allowed, denied)),
        })
    }

    /// Whoever shows bad credentials is not anonymous.
    async fn identify(&self, request: &Parts) -> Result<User, String> {
        let chain = request.extensions.get::<ClientChain>().cloned().unwrap_or_default();
        let mut outcome = self.authorities.as_ref().and_then(|authorities| authorities.identify(&chain.0));
        if !matches!(outcome, Some(Ok(_)))
            && let Some((reviews, token)) = self.tokens.as_ref().zip(bearer_token(request))
        {
            let review = reviews.ask(json!({"token": token})).await.map_err(|error| error.to_string())?;
            outcome = Some(review.authenticated.then_some(review.user).ok_or_else(|| "an invalid token".into()));
        }
        let in_group = |mut user: User, group: &str| {
            user.groups.extend((!user.groups.iter().any(|known| known == group)).then(|| group.into()));
            user
        };
        match outcome {
            Some(user) => Ok(in_group(user?, "system:authenticated")),
            None if self.admits_anonymous => {
                Ok(in_group(User { username: "system:anonymous".into(), ..User::default() }, "system:unauthenticated"))
            }
            None => Err("no credentials".into()),
        }
    }

    async fn authorize(&self, user: &User, request: &Parts) -> Result<(), (StatusCode, String)> {
        let Some(reviews) = &self.access else { return Ok(()) };
        let verb = verb(&request.method);
        let subresources = subresources(request.uri.path());
        let subject =
            format!("user={}, verb={verb}, resource=nodes, subresource(s)=[{}]", user.username, subresources.join(" "));
        for subresource in subresources {
            let attributes = json!({
                "verb": verb, "version": "v1", "resource": "nodes", "subresource": subresource, "name": self.node_name,
            });
            let question = json!({
                "user": user.username, "uid": user.uid, "groups": user.groups, "extra": user.extra,
                "resourceAttributes": attributes,
            });
            match reviews.ask(question).await {
                Ok(review) if review.allowed => return Ok(()),
                Ok(_) => {}
                Err(error) => {
                    warn!(%error, subject, "cannot authorize a request");
                    return Err((StatusCode::INTERNAL_SERVER_ERROR, format!("Authorization error ({subject})")));
                }
            }
        }
        Err((StatusCode::FORBIDDEN, format!("Forbidden ({subject})")))
    }
}

pub async fn check(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    let (head, body) = request.into_parts();
    let verdict = match guard.identify(&head).await {
        Ok(user) => guard.authorize(&user, &head).await,
        Err(problem) => {
            debug!(problem, "cannot authenticate a request");
            Err((StatusCode::UNAUTHORIZED, "Unauthorized".into()))
        }
    };
    match verdict {
        Ok(()) => next.run(Request::from_parts(head, body)).await,
        Err(refusal) => refusal.into_response(),
    }
}

fn bearer_token(request: &Parts) -> Option<&str> {
    let mut words = request.headers.get(AUTHORIZATION)?.to_str().ok()?.split_whitespace();
    words.next().filter(|scheme| scheme.eq_ignore_ascii_case("bearer")).and(words.next())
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

/// Access to any one of them will do.
fn subresources(path: &str) -> &'static [&'static str] {
    match path.split('/').nth(1).unwrap_or_default() {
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
