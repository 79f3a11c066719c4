//! Back-off, rate limits and queues.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use keelet_host::lock;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout};

/// Delays that double up to a limit.
#[derive(Clone, Debug)]
pub struct BackOff {
    first: Duration,
    limit: Duration,
    next: Duration,
}

impl BackOff {
    pub const fn new(first: Duration, limit: Duration) -> Self {
        Self { first, limit, next: first }
    }

    /// For a failed request to the API server.
    pub const fn for_api() -> Self {
        Self::new(Duration::from_millis(50), Duration::from_secs(7))
    }

    pub fn step(&mut self) -> Duration {
        let delay = self.next;
        self.next = (delay * 2).min(self.limit);
        delay
    }

    /// The next delay and up to half as long again, so that many nodes do not return at once.
    pub fn jittered_step(&mut self) -> Duration {
        jittered(self.step(), 0.5)
    }

    pub async fn wait(&mut self) {
        sleep(self.jittered_step()).await;
    }

    pub fn reset(&mut self) {
        self.next = self.first;
    }
}

/// `period`, lengthened at random by up to `share` of it.
pub fn jittered(period: Duration, share: f64) -> Duration {
    period.mul_f64(1.0 + share * fastrand::f64())
}

/// A token bucket, kept as the time at which it will be full again.
#[derive(Debug)]
pub struct TokenBucket {
    refill: Duration,
    burst: u32,
    full_at: Instant,
}

impl TokenBucket {
    pub fn new(refill: Duration, burst: u32, now: Instant) -> Self {
        Self { refill, burst: burst.max(1), full_at: now }
    }

    fn wait_for_token(&self, now: Instant) -> Duration {
        self.full_at.saturating_duration_since(now).saturating_sub(self.refill * (self.burst - 1))
    }

    /// Takes a token, on credit if need be, and returns how long until it is due.
    fn reserve(&mut self, now: Instant) -> Duration {
        let wait = self.wait_for_token(now);
        self.full_at = self.full_at.max(now) + self.refill;
        wait
    }

    pub fn try_take(&mut self, now: Instant) -> bool {
        self.wait_for_token(now).is_zero() && self.reserve(now).is_zero()
    }
}

/// A rate limit that many tasks share.
pub struct RateLimiter(Mutex<TokenBucket>);

impl RateLimiter {
    /// A rate of 0 means no limit.
    pub fn new(per_second: u32, burst: u32) -> Self {
        let refill = Duration::from_secs(1).checked_div(per_second).unwrap_or_default();
        Self(Mutex::new(TokenBucket::new(refill, burst, Instant::now())))
    }

    pub async fn pass(&self) {
        let wait = lock(&self.0).reserve(Instant::now());
        if !wait.is_zero() {
            sleep(wait).await;
        }
    }
}

/// Lets only so much work compete for the CPUs. Work that outlasts its turn goes on, but holds up no other.
#[derive(Clone)]
pub struct Queue {
    places: Arc<Semaphore>,
    turn: Duration,
}

impl Queue {
    pub fn new(width: usize, turn: Duration) -> Self {
        Self { places: Arc::new(Semaphore::new(width.max(1))), turn }
    }

    pub async fn join<T>(self, work: impl Future<Output = T>) -> T {
        let place = self.places.acquire().await;
        let mut work = Box::pin(work);
        if let Ok(outcome) = timeout(self.turn, &mut work).await {
            return outcome;
        }
        drop(place);
        work.await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_lets_the_burst_through_and_paces_the_rest() {
        let now = Instant::now();
        let mut bucket = TokenBucket::new(Duration::from_millis(100), 3, now);
        assert_eq!([(); 5].map(|()| bucket.reserve(now).as_millis()), [0, 0, 0, 100, 200]);
    }

    #[tokio::test]
    async fn queued_work_takes_turns_and_passes_what_hangs() {
        let queue = Queue::new(1, Duration::from_millis(250));
        let log = Mutex::new(String::new());
        let work = async |name| {
            lock(&log).push(name);
            tokio::task::yield_now().await;
            lock(&log).push(name);
        };
        tokio::select! {
            biased;
            () = queue.clone().join(std::future::pending()) => unreachable!(),
            _ = futures::future::join(queue.clone().join(work('a')), queue.clone().join(work('b'))) => {}
        }
        assert_eq!(*lock(&log), "aabb");
    }
}
