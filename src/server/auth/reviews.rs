//! TokenReviews and SubjectAccessReviews, whose answers are kept for a while.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use keelet_host::lock;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use super::User;
use crate::client::{ApiClient, Error};
use crate::flow_control::jittered;

const MAX_KEPT: usize = 1024;
/// The kubelet's retries: five attempts, each pause half as long again as the last.
const ATTEMPTS: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(500);
/// For all attempts together, because a client is waiting.
const TIMEOUT: Duration = Duration::from_secs(30);

/// The status of either kind of review.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Answer {
    pub authenticated: bool,
    pub(super) user: User,
    pub allowed: bool,
}

impl Answer {
    fn is_yes(&self) -> bool {
        self.authenticated || self.allowed
    }
}

pub struct Reviews {
    api: ApiClient,
    path: &'static str,
    keep_yes: Duration,
    keep_no: Duration,
    /// By the question's digest, so that no token stays in memory.
    kept: Mutex<HashMap<Vec<u8>, (Answer, Instant)>>,
}

impl Reviews {
    pub fn of_tokens(api: ApiClient, keep: Duration) -> Self {
        let path = "/apis/authentication.k8s.io/v1/tokenreviews";
        Self { api, path, keep_yes: keep, keep_no: keep, kept: Mutex::default() }
    }

    pub fn of_access(api: ApiClient, keep_yes: Duration, keep_no: Duration) -> Self {
        let path = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
        Self { api, path, keep_yes, keep_no, kept: Mutex::default() }
    }

    pub async fn ask(&self, spec: Value) -> Result<Answer, Error> {
        let key = digest(&SHA256, spec.to_string().as_bytes()).as_ref().to_vec();
        let now = Instant::now();
        if let Some((answer, _)) = lock(&self.kept).get(&key).filter(|(_, expiry)| *expiry > now) {
            return Ok(answer.clone());
        }
        let answer = timeout(TIMEOUT, self.create(&json!({"spec": spec}))).await;
        let answer = answer.map_err(|_| Error::Unreachable(format!("no review within {TIMEOUT:?}")))??;
        let mut kept = lock(&self.kept);
        // Refusals are what a stranger can pile up, so they go first.
        let is_full = kept.len() >= MAX_KEPT;
        kept.retain(|_, (other, expiry)| *expiry > now && (other.is_yes() || !is_full));
        if kept.len() < MAX_KEPT {
            kept.insert(key, (answer.clone(), now + if answer.is_yes() { self.keep_yes } else { self.keep_no }));
        }
        Ok(answer)
    }

    async fn create(&self, review: &Value) -> Result<Answer, Error> {
        #[derive(Deserialize)]
        struct Review {
            status: Answer,
        }

        let mut pause = FIRST_PAUSE;
        let mut attempts = 1;
        loop {
            match self.api.create::<Review>(self.path, review).await {
                Err(error) if error.is_transient() && attempts < ATTEMPTS => sleep(jittered(pause, 0.2)).await,
                outcome => return Ok(outcome?.status),
            }
            pause = pause.mul_f64(1.5);
            attempts += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::client::fake;

    /// Whether access is allowed after these replies, of which 0 is a broken connection. None may be left over.
    async fn outcome(replies: &[u16]) -> Result<bool, Error> {
        let (api, mut server) = fake::start();
        let reviews = Reviews::of_access(api, Duration::ZERO, Duration::ZERO);
        let answer = tokio::spawn(async move { reviews.ask(json!({})).await });
        for &code in replies {
            let call = server.next().await;
            if code > 0 {
                call.reply(code, json!({"status": {"allowed": true}})).await;
            }
        }
        assert!(server.within(TIMEOUT).await.is_none());
        answer.await.unwrap().map(|answer| answer.allowed)
    }

    #[tokio::test(start_paused = true)]
    async fn a_review_is_tried_five_times_unless_the_refusal_is_final() {
        assert_eq!(outcome(&[500, 0, 429, 504, 201]).await, Ok(true));
        assert!(outcome(&[500; 5]).await.unwrap_err().is_transient());
        assert!(!outcome(&[403]).await.unwrap_err().is_transient());
    }
}
