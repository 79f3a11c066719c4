//! Who may use a node. All tests start at once and queue here, so that neither node idles while the other has work.

use std::sync::{Condvar, Mutex, PoisonError};

/// A number of slots on `node-a` and on `node-b`.
pub type Slots = [usize; 2];

pub const SHARE_OF_HOST: Slots = [1, 0];
pub const SHARE_OF_GUEST: Slots = [0, 1];
pub const WHOLE_HOST: Slots = [WHOLE_CLUSTER[0], 0];
pub const WHOLE_GUEST: Slots = [0, WHOLE_CLUSTER[1]];
pub const WHOLE_CLUSTER: Slots = [4, 2];

static FREE: Mutex<Slots> = Mutex::new(WHOLE_CLUSTER);
static FREED: Condvar = Condvar::new();

/// Lasts until it is dropped.
pub struct Reservation(Slots);

impl Reservation {
    pub fn take(wanted @ [a, b]: Slots) -> Self {
        let mut free = FREED.wait_while(FREE.lock().unwrap(), |free| free[0] < a || free[1] < b).unwrap();
        *free = [free[0] - a, free[1] - b];
        Self(wanted)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let [a, b] = self.0;
        let mut free = FREE.lock().unwrap_or_else(PoisonError::into_inner);
        *free = [free[0] + a, free[1] + b];
        FREED.notify_all();
    }
}
