//! Slows down an action that the runtime reports as done, and that is called for again all the same: the stop of a
//! container that stays listed as running, or a sandbox that never gets an address.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

use super::plan::ActionKey;
use crate::flow_control::BackOff;

const REPEAT_BACK_OFF: BackOff = BackOff::new(Duration::from_millis(100), Duration::from_secs(10));
const FORGOTTEN_AFTER: Duration = Duration::from_secs(60);

/// When each action last began, and the back-off between its repeats.
#[derive(Default)]
pub struct Repeats(HashMap<ActionKey, (Instant, BackOff)>);

impl Repeats {
    /// Returns how long an action that begins now has to wait, or `None` if it is no repeat.
    pub fn delay(&mut self, key: &ActionKey, now: Instant) -> Option<Duration> {
        self.0.retain(|_, (began, _)| now.duration_since(*began) < FORGOTTEN_AFTER);
        let Some((began, back_off)) = self.0.get_mut(key) else {
            self.0.insert(key.clone(), (now, REPEAT_BACK_OFF));
            return None;
        };
        *began = now;
        Some(back_off.step())
    }

    /// An action that has failed has a back-off of its own, so its next try is no repeat.
    pub fn forget(&mut self, key: &ActionKey) {
        self.0.remove(key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_quick_repeat_of_the_same_task_waits() {
        let mut repeats = Repeats::default();
        let start = Instant::now();
        let mut millis = |id: &str, second| {
            let delay = repeats.delay(&ActionKey::Stop(id.into()), start + Duration::from_secs(second));
            delay.map(|delay| delay.as_millis())
        };
        let delays = [millis("a", 0), millis("a", 1), millis("b", 1), millis("a", 2), millis("a", 62)];
        assert_eq!(delays, [None, Some(100), None, Some(200), None]);
    }
}
