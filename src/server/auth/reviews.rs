//! Creates TokenReviews and SubjectAccessReviews, and caches their results.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use k8s_openapi::api::authentication::v1::TokenReview;
use k8s_openapi::api::authorization::v1::SubjectAccessReview;
use keelet_host::lock;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use super::user::UserInfo;
use crate::client::{ApiClient, Error, resource_path};
use crate::flow_control::jittered;

const CACHE_SIZE: usize = 1024;
/// As in the kubelet, a review gets five attempts, and each delay is 1.5 times the one before.
const ATTEMPTS: u32 = 5;
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(500);
/// This limits all attempts together, because a client is waiting.
const TIMEOUT: Duration = Duration::from_secs(30);

/// The status of either kind of review.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct ReviewStatus {
    pub authenticated: bool,
    pub user: UserInfo,
    pub allowed: bool,
}

impl ReviewStatus {
    fn is_positive(&self) -> bool {
        self.authenticated || self.allowed
    }
}

/// A caching client for one kind of review.
pub struct ReviewClient {
    api: ApiClient,
    path: String,
    positive_ttl: Duration,
    negative_ttl: Duration,
    /// Holds each status with its expiry. The key is the digest of the review's spec, so that no token stays in memory.
    cache: Mutex<HashMap<Vec<u8>, (ReviewStatus, Instant)>>,
}

impl ReviewClient {
    /// Creates TokenReviews. Valid and invalid tokens are both cached for `ttl`.
    pub fn for_tokens(api: ApiClient, ttl: Duration) -> Self {
        let path = resource_path::collection::<TokenReview>();
        Self { api, path, positive_ttl: ttl, negative_ttl: ttl, cache: Mutex::default() }
    }

    /// Creates SubjectAccessReviews.
    pub fn for_access(api: ApiClient, positive_ttl: Duration, negative_ttl: Duration) -> Self {
        let path = resource_path::collection::<SubjectAccessReview>();
        Self { api, path, positive_ttl, negative_ttl, cache: Mutex::default() }
    }

    /// Returns the status of a review with this spec. A failure to get one is not cached.
    pub async fn review(&self, spec: Value) -> Result<ReviewStatus, Error> {
        let key = digest(&SHA256, spec.to_string().as_bytes()).as_ref().to_vec();
        let now = Instant::now();
        if let Some((status, _)) = lock(&self.cache).get(&key).filter(|(_, expiry)| *expiry > now) {
            return Ok(status.clone());
        }
        let status = timeout(TIMEOUT, self.create(&json!({"spec": spec}))).await;
        let status = status.map_err(|_| Error::Unreachable(format!("no review within {TIMEOUT:?}")))??;
        let mut cache = lock(&self.cache);
        // Any client can fill the cache with denials, so a full cache drops those.
        let is_full = cache.len() >= CACHE_SIZE;
        cache.retain(|_, (cached, expiry)| *expiry > now && (cached.is_positive() || !is_full));
        if cache.len() < CACHE_SIZE {
            cache.insert(
                key,
                (status.clone(), now + if status.is_positive() { self.positive_ttl } else { self.negative_ttl }),
            );
        }
        Ok(status)
    }

    async fn create(&self, review: &Value) -> Result<ReviewStatus, Error> {
        #[derive(Deserialize)]
        struct Review {
            status: ReviewStatus,
        }

        let mut delay = FIRST_RETRY_DELAY;
        let mut attempts = 1;
        loop {
            match self.api.create::<Review>(&self.path, review).await {
                Err(error) if error.is_transient() && attempts < ATTEMPTS => sleep(jittered(delay, 0.2)).await,
                outcome => return Ok(outcome?.status),
            }
            delay = delay.mul_f64(1.5);
            attempts += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::client::fake;

    /// Returns whether access is allowed after these status codes, where 0 is a broken connection. It asserts that
    /// no further attempt follows.
    async fn outcome(replies: &[u16]) -> Result<bool, Error> {
        let (api, mut server) = fake::start();
        let reviews = ReviewClient::for_access(api, Duration::ZERO, Duration::ZERO);
        let status = tokio::spawn(async move { reviews.review(json!({})).await });
        for &code in replies {
            let call = server.next().await;
            if code > 0 {
                call.reply(code, json!({"status": {"allowed": true}})).await;
            }
        }
        assert!(server.within(TIMEOUT).await.is_none());
        status.await.unwrap().map(|status| status.allowed)
    }

    #[tokio::test(start_paused = true)]
    async fn a_review_is_tried_five_times_unless_the_refusal_is_final() {
        assert_eq!(outcome(&[500, 0, 429, 504, 201]).await, Ok(true));
        assert!(outcome(&[500; 5]).await.unwrap_err().is_transient());
        assert!(!outcome(&[403]).await.unwrap_err().is_transient());
    }

    /// Reviews `spec`, and returns whether that reached the API server, which replies with `code` and `status`.
    async fn is_sent(
        reviews: &ReviewClient,
        server: &mut fake::Server,
        spec: &Value,
        code: u16,
        status: Value,
    ) -> bool {
        let mut is_sent = false;
        let serve = async {
            loop {
                let call = server.next().await;
                is_sent = true;
                call.reply(code, json!({"status": status})).await;
            }
        };
        tokio::select! {
            result = reviews.review(spec.clone()) => {
                let expected = (code == 201).then(|| status["allowed"] == true || status["authenticated"] == true);
                assert_eq!(result.ok().map(|result| result.is_positive()), expected);
            }
            () = serve => {}
        }
        is_sent
    }

    async fn assert_cached_for(reviews: &ReviewClient, server: &mut fake::Server, status: Value, ttl: Duration) {
        let spec = json!({"token": status.to_string()});
        assert!(is_sent(reviews, server, &spec, 201, status.clone()).await);
        sleep(ttl - Duration::from_secs(1)).await;
        assert!(!is_sent(reviews, server, &spec, 201, status.clone()).await, "{status} expired early");
        sleep(Duration::from_secs(1)).await;
        assert!(is_sent(reviews, server, &spec, 201, status.clone()).await, "{status} outlived its TTL");
    }

    #[tokio::test(start_paused = true)]
    async fn valid_and_invalid_tokens_are_cached_for_the_same_ttl() {
        let (api, mut server) = fake::start();
        let ttl = Duration::from_secs(120);
        let reviews = ReviewClient::for_tokens(api, ttl);
        assert_cached_for(&reviews, &mut server, json!({"authenticated": true}), ttl).await;
        assert_cached_for(&reviews, &mut server, json!({"authenticated": false}), ttl).await;
    }

    #[tokio::test(start_paused = true)]
    async fn allowed_and_denied_access_each_have_their_own_ttl() {
        let (api, mut server) = fake::start();
        let authorized_ttl = Duration::from_secs(300);
        let unauthorized_ttl = Duration::from_secs(30);
        let reviews = ReviewClient::for_access(api, authorized_ttl, unauthorized_ttl);
        assert_cached_for(&reviews, &mut server, json!({"allowed": true}), authorized_ttl).await;
        assert_cached_for(&reviews, &mut server, json!({"allowed": false}), unauthorized_ttl).await;
    }

    #[tokio::test(start_paused = true)]
    async fn a_failed_review_is_not_cached() {
        let (api, mut server) = fake::start();
        let reviews = ReviewClient::for_tokens(api, Duration::from_secs(120));
        assert!(is_sent(&reviews, &mut server, &json!({}), 403, json!({})).await);
        assert!(is_sent(&reviews, &mut server, &json!({}), 201, json!({"authenticated": true})).await);
    }

    #[tokio::test(start_paused = true)]
    async fn invalid_tokens_neither_grow_the_cache_nor_displace_a_valid_one() {
        let (api, mut server) = fake::start();
        let reviews = ReviewClient::for_tokens(api, Duration::from_secs(120));
        let valid = json!({"token": "valid"});
        assert!(is_sent(&reviews, &mut server, &valid, 201, json!({"authenticated": true})).await);
        for token in 0..=CACHE_SIZE {
            assert!(is_sent(&reviews, &mut server, &json!({"token": token}), 201, json!({})).await);
        }
        assert!(lock(&reviews.cache).len() < CACHE_SIZE);
        assert!(!is_sent(&reviews, &mut server, &valid, 201, json!({"authenticated": true})).await);
    }
}
