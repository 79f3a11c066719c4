//! Back-off, jitter, and limits on rate and concurrency.

use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use keelet_host::lock;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout};

/// An exponential back-off, whose delays double up to a limit.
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

    /// The back-off for a failed request to the API server.
    pub const fn for_api() -> Self {
        Self::new(Duration::from_millis(50), Duration::from_secs(7))
    }

    /// Returns the next delay, and doubles the one after it.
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

/// Returns `period`, lengthened at random by up to `factor` times itself.
pub fn jittered(period: Duration, factor: f64) -> Duration {
    period.mul_f64(1.0 + factor * fastrand::f64())
}

/// The time from `due` to the next tick. Ticks are a second apart, and periodic work that can wait runs together on
/// them, because waking up costs more CPU than most of that work does.
pub fn time_to_next_tick(due: Instant) -> Duration {
    static FIRST_TICK: LazyLock<Instant> = LazyLock::new(Instant::now);
    match due.saturating_duration_since(*FIRST_TICK).subsec_nanos() {
        0 => Duration::ZERO,
        past_tick => Duration::from_secs(1) - Duration::from_nanos(past_tick.into()),
    }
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

    fn time_until_token(&self, now: Instant) -> Duration {
        self.full_at.saturating_duration_since(now).saturating_sub(self.refill * (self.burst - 1))
    }

    /// When a token is available, which is `now` if there is one.
    pub fn next_token(&self, now: Instant) -> Instant {
        now + self.time_until_token(now)
    }

    /// Takes a token, on credit if need be, and returns how long until it is due.
    fn reserve(&mut self, now: Instant) -> Duration {
        let wait = self.time_until_token(now);
        self.full_at = self.full_at.max(now) + self.refill;
        wait
    }

    /// Takes a token only if one is available now.
    pub fn try_take(&mut self, now: Instant) -> bool {
        let has_token = self.time_until_token(now).is_zero();
        if has_token {
            self.reserve(now);
        }
        has_token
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

    /// Waits until the caller's turn has come.
    pub async fn wait(&self) {
        let wait = lock(&self.0).reserve(Instant::now());
        if !wait.is_zero() {
            sleep(wait).await;
        }
    }
}

/// Limits how many futures compete for the CPUs. One that runs longer than `max_hold` goes on, but frees its permit.
#[derive(Clone)]
pub struct ConcurrencyLimiter {
    permits: Arc<Semaphore>,
    max_hold: Duration,
}

impl ConcurrencyLimiter {
    pub fn new(limit: usize, max_hold: Duration) -> Self {
        Self { permits: Arc::new(Semaphore::new(limit.max(1))), max_hold }
    }

    /// Waits for a permit, and then runs `work`.
    pub async fn run<T>(self, work: impl Future<Output = T>) -> T {
        let permit = self.permits.acquire().await;
        let mut work = Box::pin(work);
        if let Ok(outcome) = timeout(self.max_hold, &mut work).await {
            return outcome;
        }
        drop(permit);
        work.await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn periodic_work_meets_on_one_tick_and_stays_on_it() {
        time_to_next_tick(Instant::now());
        let now = Instant::now();
        for due in [0, 1, 333, 999].map(|millis| now + Duration::from_millis(millis)) {
            let delay = time_to_next_tick(due);
            assert!(delay < Duration::from_secs(1));
            assert_eq!(time_to_next_tick(due + delay + Duration::from_secs(10)), Duration::ZERO);
        }
    }

    #[test]
    fn a_bucket_lets_the_burst_through_and_paces_the_rest() {
        let now = Instant::now();
        let mut bucket = TokenBucket::new(Duration::from_millis(100), 3, now);
        assert_eq!([(); 5].map(|()| bucket.reserve(now).as_millis()), [0, 0, 0, 100, 200]);
    }

    #[tokio::test]
    async fn queued_work_takes_turns_and_passes_what_hangs() {
        let limiter = ConcurrencyLimiter::new(1, Duration::from_millis(250));
        let log = Mutex::new(String::new());
        let work = async |name| {
            lock(&log).push(name);
            tokio::task::yield_now().await;
            lock(&log).push(name);
        };
        tokio::select! {
            biased;
            () = limiter.clone().run(std::future::pending()) => unreachable!(),
            _ = futures::future::join(limiter.clone().run(work('a')), limiter.clone().run(work('b'))) => {}
        }
        assert_eq!(*lock(&log), "aabb");
    }
}
