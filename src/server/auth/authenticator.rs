//! Authentication: who has sent a request, by its client certificate or its bearer token.

use http::header::AUTHORIZATION;
use http::request::Parts;
use serde_json::json;

use super::reviews::ReviewClient;
use super::user::UserInfo;
use super::x509::{CertificateError, X509Authenticator};
use crate::client;
use crate::transport::http_server::PeerCertificates;

/// Why a request has no user. It is only logged, so that an unknown client learns nothing.
#[derive(Debug, thiserror::Error)]
pub enum AuthenticationError {
    #[error(transparent)]
    Certificate(#[from] CertificateError),
    #[error(transparent)]
    TokenReview(#[from] client::Error),
    #[error("an invalid token")]
    InvalidToken,
    #[error("no credentials")]
    NoCredentials,
}

/// The methods that the `authentication` settings turn on.
pub struct Authenticator {
    pub x509: Option<X509Authenticator>,
    pub token_reviews: Option<ReviewClient>,
    pub allows_anonymous: bool,
}

impl Authenticator {
    /// Tries the certificate and then the token. A client that sends bad credentials is not taken for anonymous.
    pub async fn authenticate(&self, request: &Parts) -> Result<UserInfo, AuthenticationError> {
        let chain = request.extensions.get::<PeerCertificates>().cloned().unwrap_or_default();
        let by_certificate = self.x509.as_ref().and_then(|x509| x509.authenticate(&chain.0));
        let token = self.token_reviews.as_ref().zip(bearer_token(request));
        let user = match (by_certificate, token) {
            (Some(Ok(user)), _) => user,
            (_, Some((token_reviews, token))) => {
                let status = token_reviews.review(json!({"token": token})).await?;
                status.authenticated.then_some(status.user).ok_or(AuthenticationError::InvalidToken)?
            }
            (Some(Err(error)), None) => return Err(error.into()),
            (None, None) if self.allows_anonymous => {
                let anonymous = UserInfo { username: "system:anonymous".into(), ..UserInfo::default() };
                return Ok(anonymous.with_group("system:unauthenticated"));
            }
            (None, None) => return Err(AuthenticationError::NoCredentials),
        };
        Ok(user.with_group("system:authenticated"))
    }
}

fn bearer_token(request: &Parts) -> Option<&str> {
    let mut words = request.headers.get(AUTHORIZATION)?.to_str().ok()?.split_whitespace();
    words.next().filter(|scheme| scheme.eq_ignore_ascii_case("bearer")).and(words.next())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use serde_json::Value;

    use super::*;
    use crate::client::fake;

    /// Authenticates a request with this `Authorization` header. The API server gives any TokenReview this status.
    async fn authenticate(
        allows_anonymous: bool,
        header: &str,
        status: Value,
    ) -> Result<UserInfo, AuthenticationError> {
        let (api, mut server) = fake::start();
        let token_reviews = Some(ReviewClient::for_tokens(api, Duration::ZERO));
        let authenticator = Authenticator { x509: None, token_reviews, allows_anonymous };
        let (request, ()) = http::Request::get("/").header(AUTHORIZATION, header).body(()).unwrap().into_parts();
        let reply = async {
            if let Some(call) = server.within(Duration::from_secs(1)).await {
                assert_eq!(call.body, json!({"spec": {"token": "secret"}}));
                call.reply(201, json!({"status": status})).await;
            }
        };
        tokio::join!(authenticator.authenticate(&request), reply).0
    }

    #[tokio::test(start_paused = true)]
    async fn a_valid_token_gives_its_user_in_the_authenticated_group() {
        for groups in [json!(["team"]), json!(["team", "system:authenticated"])] {
            let status = json!({"authenticated": true, "user": {"username": "ada", "groups": groups}});
            let user = authenticate(true, "bEARER secret", status).await.unwrap();
            assert_eq!(user.username, "ada");
            assert_eq!(user.groups, ["team", "system:authenticated"]);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_request_without_a_token_can_be_anonymous() {
        let invalid = authenticate(true, "Bearer secret", json!({"user": {"username": "ada"}})).await;
        assert!(matches!(invalid, Err(AuthenticationError::InvalidToken)), "{invalid:?}");
        let missing = authenticate(false, "", Value::Null).await;
        assert!(matches!(missing, Err(AuthenticationError::NoCredentials)), "{missing:?}");
        let anonymous = authenticate(true, "Basic secret", Value::Null).await.unwrap();
        assert_eq!(anonymous.username, "system:anonymous");
        assert_eq!(anonymous.groups, ["system:unauthenticated"]);
    }
}
