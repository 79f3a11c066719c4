//! Who may use a node. All tests start at once and queue here, so that neither node idles while the other has work.

use std::sync::{Condvar, Mutex, PoisonError};

/// A number of seats on `node-a` and on `node-b`.
pub type Seats = [usize; 2];

pub const SHARE_OF_HOST: Seats = [1, 0];
pub const SHARE_OF_GUEST: Seats = [0, 1];
pub const WHOLE_HOST: Seats = [WHOLE_CLUSTER[0], 0];
pub const WHOLE_GUEST: Seats = [0, WHOLE_CLUSTER[1]];
pub const WHOLE_CLUSTER: Seats = [4, 2];

static FREE: Mutex<Seats> = Mutex::new(WHOLE_CLUSTER);
static FREED: Condvar = Condvar::new();

/// Lasts until it is dropped.
pub struct Turn(Seats);

impl Turn {
    pub fn take(wanted @ [a, b]: Seats) -> Self {
        let mut free = FREED.wait_while(FREE.lock().unwrap(), |free| free[0] < a || free[1] < b).unwrap();
        *free = [free[0] - a, free[1] - b];
        Self(wanted)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let [a, b] = self.0;
        let mut free = FREE.lock().unwrap_or_else(PoisonError::into_inner);
        *free = [free[0] + a, free[1] + b];
        FREED.notify_all();
    }
}
