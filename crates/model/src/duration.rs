//! Conversion of the API's counts of seconds to durations.

use std::time::Duration;

/// Converts seconds from a spec. The count is clamped, so that adding the result to a clock cannot overflow.
pub fn seconds(count: i64) -> Duration {
    Duration::from_secs(count.clamp(0, i32::MAX.into()).cast_unsigned())
}
