//! Authentication and authorization of the HTTPS API. Both come before routing, so that an unknown client cannot even
//! learn which paths exist.

mod authenticator;
mod authorizer;
mod reviews;
mod user;
mod x509;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use http::StatusCode;
use keelet_config::{AuthorizationMode, Config, Error, Feature};
use tracing::{debug, warn};

use self::authenticator::Authenticator;
use self::authorizer::WebhookAuthorizer;
use self::reviews::ReviewClient;
use self::x509::X509Authenticator;
use super::error::HttpError;
use crate::client::ApiClient;
use crate::flow_control::RateLimiter;

/// The state of the [`filter`] middleware.
pub struct AuthFilter {
    authenticator: Authenticator,
    /// This is `None` in the mode `AlwaysAllow`.
    authorizer: Option<WebhookAuthorizer>,
}

impl AuthFilter {
    /// Fails if the client CA cannot be loaded, or if a webhook is turned on without an API server.
    pub fn new(config: &Config, api: &ApiClient) -> Result<Self, Error> {
        let kubelet = &config.kubelet;
        let authentication = &kubelet.authentication;
        let authorization = &kubelet.authorization;
        let authorizes_by_webhook = authorization.mode == AuthorizationMode::Webhook;
        if api.is_standalone() && (authentication.webhook.enabled || authorizes_by_webhook) {
            let remedy = "set authentication.webhook.enabled: false and authorization.mode: AlwaysAllow";
            return Err(Error::new("--kubeconfig", format!("webhooks need an API server; give one, or {remedy}")));
        }
        if authentication.anonymous.enabled && !authorizes_by_webhook && !kubelet.address.is_loopback() {
            warn!(port = kubelet.port, "anyone who reaches this port controls every pod; turn anonymous access off");
        }
        // Each kind of review has its own rate limit, so that a flood of bad tokens starves neither pods nor known
        // users.
        let throttled_api = || api.with_rate_limiter(RateLimiter::new(kubelet.kube_api_qps, kubelet.kube_api_burst));
        let token_ttl = authentication.webhook.cache_ttl.0;
        let authenticator = Authenticator {
            x509: X509Authenticator::load(&authentication.x509.client_ca_file)?,
            token_reviews: authentication.webhook.enabled.then(|| ReviewClient::for_tokens(throttled_api(), token_ttl)),
            allows_anonymous: authentication.anonymous.enabled,
        };
        let authorized_ttl = authorization.webhook.cache_authorized_ttl.0;
        let unauthorized_ttl = authorization.webhook.cache_unauthorized_ttl.0;
        let authorizer = authorizes_by_webhook.then(|| WebhookAuthorizer {
            node_name: config.node_name.clone(),
            is_fine_grained: config.is_enabled(Feature::KubeletFineGrainedAuthz),
            access_reviews: ReviewClient::for_access(throttled_api(), authorized_ttl, unauthorized_ttl),
        });
        Ok(Self { authenticator, authorizer })
    }
}

/// The middleware that passes a request on only if its sender is authenticated and authorized.
pub async fn filter(State(auth): State<Arc<AuthFilter>>, request: Request, next: Next) -> Result<Response, HttpError> {
    let (head, body) = request.into_parts();
    let user = auth.authenticator.authenticate(&head).await.map_err(|error| {
        debug!(problem = error.to_string(), "cannot authenticate a request");
        HttpError::new(StatusCode::UNAUTHORIZED, "Unauthorized")
    })?;
    if let Some(authorizer) = &auth.authorizer {
        authorizer.authorize(&user, &head).await?;
    }
    Ok(next.run(Request::from_parts(head, body)).await)
}
