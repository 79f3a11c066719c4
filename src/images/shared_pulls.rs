//! Makes the runtime's PullImage calls within the node's limits. Pods that would make the same call share one.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared, WeakShared};
use keelet_config::KubeletConfig;
use keelet_host::lock;
use tokio::sync::{Semaphore, watch};
use tokio::time::Instant;

use super::request::ImageRequest;
use crate::client::events::WaitReason;
use crate::flow_control::RateLimiter;
use crate::runtime::{Runtime, cri};

/// containerd unpacks an image for the snapshotter of the handler that this annotation of the pod names.
const HANDLER_ANNOTATION: &str = "io.containerd.cri.runtime-handler";

/// The reference of the image and the time of its pull, or the runtime's message.
pub type Outcome = Result<(String, Duration), String>;

/// All that decides what a call brings, and to whom.
#[derive(PartialEq)]
struct Key {
    image: String,
    credentials: Option<cri::AuthConfig>,
    handler: Option<String>,
}

/// It is cancelled when the last pod that waits for it lets go.
struct Call {
    key: Key,
    outcome: WeakShared<BoxFuture<'static, Outcome>>,
    started_at: StartedAt,
}

/// This is `None` while the call waits for other pulls or for the rate limit.
type StartedAt = watch::Receiver<Option<Instant>>;

/// Enforces `serializeImagePulls`, `maxParallelImagePulls` and `registryPullQPS`.
struct Limits {
    parallel_pulls: Semaphore,
    rate_limiter: RateLimiter,
}

pub struct SharedPulls {
    runtime: Runtime,
    limits: Arc<Limits>,
    calls: Mutex<Vec<Call>>,
}

impl SharedPulls {
    pub fn new(config: &KubeletConfig, runtime: Runtime) -> Self {
        let parallel = if config.serialize_image_pulls { Some(1) } else { config.max_parallel_image_pulls };
        let limits = Limits {
            parallel_pulls: Semaphore::new(parallel.map_or(Semaphore::MAX_PERMITS, |count| count as usize)),
            rate_limiter: RateLimiter::new(config.registry_pull_qps, config.registry_burst),
        };
        Self { runtime, limits: Arc::new(limits), calls: Mutex::default() }
    }

    /// With `must_be_current`, the registry is asked after this function was called, since a call that was under way
    /// may have resolved the tag before it was moved. That call is still awaited, so that its layers are fetched once.
    pub async fn pull(
        &self,
        request: &ImageRequest<'_>,
        pull: cri::PullImageRequest,
        must_be_current: bool,
    ) -> Outcome {
        let asked_at = Instant::now();
        loop {
            let (outcome, mut started_at) = self.join_or_make(request, &pull);
            let is_current = started_at.borrow().is_none_or(|started_at| started_at >= asked_at);
            let image = request.image;
            let show_waits = async {
                let turn = started_at.wait_for(Option::is_some).map(drop);
                request.events.during(WaitReason::Image, format!("other pulls, before that of {image}"), turn).await;
                request.events.during(WaitReason::Image, format!("the pull of {image}"), std::future::pending()).await
            };
            let outcome = tokio::select! {
                biased;
                outcome = outcome => outcome,
                never = show_waits => never,
            };
            if is_current || !must_be_current {
                return outcome;
            }
        }
    }

    fn join_or_make(
        &self,
        request: &ImageRequest<'_>,
        pull: &cri::PullImageRequest,
    ) -> (Shared<BoxFuture<'static, Outcome>>, StartedAt) {
        let key = Key {
            image: pull.image.as_ref().map(|spec| spec.image.clone()).unwrap_or_default(),
            credentials: pull.auth.clone(),
            handler: request.pod.meta.annotations.get(HANDLER_ANNOTATION).cloned(),
        };
        let under_way = |call: &Call| call.outcome.upgrade().filter(|outcome| outcome.peek().is_none());
        let mut calls = lock(&self.calls);
        calls.retain(|call| under_way(call).is_some());
        let mut same = calls.iter().filter(|call| call.key == key);
        if let Some(joined) = same.find_map(|call| Some((under_way(call)?, call.started_at.clone()))) {
            return joined;
        }
        let (started, started_at) = watch::channel(None);
        let outcome = call(self.runtime.clone(), self.limits.clone(), pull.clone(), started).boxed().shared();
        calls.extend(outcome.downgrade().map(|outcome| Call { key, outcome, started_at: started_at.clone() }));
        (outcome, started_at)
    }
}

async fn call(
    runtime: Runtime,
    limits: Arc<Limits>,
    pull: cri::PullImageRequest,
    started: watch::Sender<Option<Instant>>,
) -> Outcome {
    let _permit = limits.parallel_pulls.acquire().await;
    limits.rate_limiter.wait().await;
    let started_at = Instant::now();
    started.send_replace(Some(started_at));
    let image_ref = runtime.pull_image(pull).await.map_err(|error| error.message)?;
    Ok((image_ref, started_at.elapsed()))
}
