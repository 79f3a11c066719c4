//! Who may use a node. All tests start at once and queue here, so that neither node idles while the other has work.

use std::io::Write;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::log_file;

/// A number of slots on `node-a` and on `node-b`.
pub type Slots = [usize; 2];

pub const SHARE_OF_HOST: Slots = [1, 0];
pub const SHARE_OF_GUEST: Slots = [0, 1];
pub const WHOLE_HOST: Slots = [WHOLE_CLUSTER[0], 0];
pub const WHOLE_GUEST: Slots = [0, WHOLE_CLUSTER[1]];
pub const WHOLE_CLUSTER: Slots = [4, 2];

struct Queue {
    free: Slots,
    /// The tests that hold or await slots on `node-a` alone.
    on_host: usize,
}

static QUEUE: Mutex<Queue> = Mutex::new(Queue { free: WHOLE_CLUSTER, on_host: 0 });
static FREED: Condvar = Condvar::new();

/// Lasts until it is dropped. How long that was goes to `reservations.log`, which shows what makes a run slow.
pub struct Reservation(Slots, Instant);

impl Reservation {
    /// `prepare` runs while the test counts as waiting.
    pub fn take(wanted @ [a, b]: Slots, prepare: impl FnOnce() + std::panic::UnwindSafe) -> Self {
        queue().on_host += usize::from(b == 0);
        if let Err(panic) = std::panic::catch_unwind(prepare) {
            queue().on_host -= usize::from(b == 0);
            FREED.notify_all();
            std::panic::resume_unwind(panic);
        }
        let mut queue = FREED.wait_while(queue(), |queue| queue.free[0] < a || queue.free[1] < b).unwrap();
        queue.free = [queue.free[0] - a, queue.free[1] - b];
        Self(wanted, Instant::now())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let Self([a, b], since) = *self;
        let mut queue = queue();
        queue.free = [queue.free[0] + a, queue.free[1] + b];
        queue.on_host -= usize::from(b == 0);
        FREED.notify_all();
        let line = format!(
            "{:4} s {:?} {}\n",
            since.elapsed().as_secs(),
            self.0,
            std::thread::current().name().unwrap_or_default()
        );
        log_file("reservations").write_all(line.as_bytes()).ok();
    }
}

/// For work that needs a CPU but neither node. It waits until only the guest's tests are left, which keep one CPU busy,
/// and goes one at a time.
pub fn await_idle_cpu() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    // The other tests need a moment to begin.
    std::thread::sleep(Duration::from_secs(2));
    drop(FREED.wait_while(queue(), |queue| queue.on_host > 0));
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn queue() -> MutexGuard<'static, Queue> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}
