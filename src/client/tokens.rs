//! Service account tokens that are bound to a pod.

use std::time::Duration;

use http::StatusCode;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ServiceAccount;
use keelet_model::Pod;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{ApiClient, Error, authorizer_lag, resource_path};

const MAX_AGE: Duration = Duration::from_hours(24);

/// A token from a TokenRequest. The offline cache stores it in this form.
#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Token {
    pub value: String,
    pub expires_at: Timestamp,
    /// This is a wall-clock time, because timers stand still while a machine is suspended.
    pub renew_at: Timestamp,
}

/// Requests a token for the pod's service account. An empty `audience` means the API server.
pub async fn request(api: &ApiClient, pod: &Pod, audience: &str, seconds: Option<i64>) -> Result<Token, Error> {
    #[derive(Deserialize)]
    struct TokenRequest {
        spec: Spec,
        status: Status,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Spec {
        expiration_seconds: u64,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Status {
        token: String,
        expiration_timestamp: Timestamp,
    }

    let account =
        resource_path::namespaced_object::<ServiceAccount>(&pod.meta.namespace, &pod.spec.service_account_name);
    let path = format!("{account}/token");
    let request = json!({"spec": {
        "audiences": if audience.is_empty() { vec![] } else { vec![audience] },
        "expirationSeconds": seconds,
        "boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": pod.meta.name, "uid": pod.meta.uid},
    }});
    let reply: TokenRequest =
        authorizer_lag::retry(&[StatusCode::FORBIDDEN, StatusCode::NOT_FOUND], || api.create(&path, &request)).await?;
    let renew_at = Timestamp::now() + renewal_age(reply.spec.expiration_seconds);
    Ok(Token { value: reply.status.token, expires_at: reply.status.expiration_timestamp, renew_at })
}

/// A token is renewed after four fifths of its lifetime or a day, whichever is less, and up to 10 s earlier to spread
/// the load.
fn renewal_age(lifetime_seconds: u64) -> Duration {
    let age = Duration::from_secs(lifetime_seconds / 5 * 4).min(MAX_AGE);
    age.saturating_sub(Duration::from_millis(fastrand::u64(..10_000))).max(Duration::from_secs(10))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_are_renewed_well_before_they_expire() {
        assert!((470..=480).contains(&renewal_age(600).as_secs()));
        assert!((86_390..=86_400).contains(&renewal_age(u64::MAX).as_secs()));
    }
}
