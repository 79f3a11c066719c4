//! Who may use a node. All tests start at once and queue here, so that neither node idles while the other has work.

use std::sync::{Condvar, Mutex, PoisonError};

pub struct Seats {
    all: usize,
    taken: Mutex<usize>,
    freed: Condvar,
}

/// Lasts until it is dropped.
pub struct Turn(&'static Seats, usize);

impl Seats {
    pub const fn new(all: usize) -> Self {
        Self { all, taken: Mutex::new(0), freed: Condvar::new() }
    }

    pub fn take(&'static self, is_alone: bool) -> Turn {
        let wanted = if is_alone { self.all } else { 1 };
        *self.freed.wait_while(self.taken.lock().unwrap(), |taken| *taken + wanted > self.all).unwrap() += wanted;
        Turn(self, wanted)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        *self.0.taken.lock().unwrap_or_else(PoisonError::into_inner) -= self.1;
        self.0.freed.notify_all();
    }
}
