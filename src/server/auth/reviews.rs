//! TokenReviews and SubjectAccessReviews, whose answers are kept for a while.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use ring::digest::{SHA256, digest};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::User;
use crate::cluster::{Api, Error};
use crate::host::lock;

const MAX_KEPT: usize = 1024;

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
    api: Api,
    path: &'static str,
    keep_yes: Duration,
    keep_no: Duration,
    /// By the question's digest, so that no token stays in memory.
    kept: Mutex<HashMap<Vec<u8>, (Answer, Instant)>>,
}

impl Reviews {
    pub fn of_tokens(api: Api, keep: Duration) -> Self {
        let path = "/apis/authentication.k8s.io/v1/tokenreviews";
        Self { api, path, keep_yes: keep, keep_no: keep, kept: Mutex::default() }
    }

    pub fn of_access(api: Api, keep_yes: Duration, keep_no: Duration) -> Self {
        let path = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
        Self { api, path, keep_yes, keep_no, kept: Mutex::default() }
    }

    pub async fn ask(&self, spec: Value) -> Result<Answer, Error> {
        #[derive(Deserialize)]
        struct Review {
            status: Answer,
        }
        let (key, now) = (digest(&SHA256, spec.to_string().as_bytes()).as_ref().to_vec(), Instant::now());
        if let Some((answer, _)) = lock(&self.kept).get(&key).filter(|(_, expiry)| *expiry > now) {
            return Ok(answer.clone());
        }
        let answer = self.api.create::<Review>(self.path, &json!({"spec": spec})).await?.status;
        let mut kept = lock(&self.kept);
        // Refusals are what a stranger can pile up, so they go first.
        let is_full = kept.len() >= MAX_KEPT;
        kept.retain(|_, (other, expiry)| *expiry > now && (other.is_yes() || !is_full));
        if kept.len() < MAX_KEPT {
            kept.insert(key, (answer.clone(), now + if answer.is_yes() { self.keep_yes } else { self.keep_no }));
        }
        Ok(answer)
    }
}
