//! Durations in Go's notation, such as `1h30m`.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// The longest duration that Go can hold, about 292 years. Adding it to a clock cannot overflow.
const MAX: Duration = Duration::from_nanos(i64::MAX as u64);
/// Microseconds have three spellings, because Go accepts both the micro sign and the Greek letter mu.
const UNITS: [(&str, Duration); 8] = [
    ("ns", Duration::from_nanos(1)),
    ("us", Duration::from_micros(1)),
    ("\u{b5}s", Duration::from_micros(1)),
    ("\u{3bc}s", Duration::from_micros(1)),
    ("ms", Duration::from_millis(1)),
    ("s", Duration::from_secs(1)),
    ("m", Duration::from_mins(1)),
    ("h", Duration::from_hours(1)),
];

/// A duration that is read and written in Go's notation. It is never negative.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct GoDuration(pub Duration);

impl GoDuration {
    pub const fn seconds(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }
}

/// The text is not a duration, or the duration is negative or too long.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{text:?} is not a duration such as 30s or 1h30m")]
pub struct ParseDurationError {
    text: String,
}

impl FromStr for GoDuration {
    type Err = ParseDurationError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text == "0" {
            return Ok(Self::default());
        }
        let nanos = nanoseconds(text.strip_prefix('+').unwrap_or(text)).filter(|nanos| *nanos <= MAX.as_nanos());
        nanos
            .map(|nanos| Self(Duration::from_nanos_u128(nanos)))
            .ok_or_else(|| ParseDurationError { text: text.into() })
    }
}

/// Adds up numbers with units. They may come in any order, and each may have a fraction.
fn nanoseconds(mut text: &str) -> Option<u128> {
    let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
    let mut sum = None;
    while !text.is_empty() {
        let (number, rest) = text.split_at(text.find(|c| !is_numeric(c))?);
        let (unit, rest) = rest.split_at(rest.find(is_numeric).unwrap_or(rest.len()));
        let (_, length) = UNITS.iter().find(|(name, _)| *name == unit)?;
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
        let nanos = digits.checked_mul(length.as_nanos())? / 10u128.checked_pow(fraction.len().try_into().ok()?)?;
        sum = Some(nanos.checked_add(sum.unwrap_or(0))?);
        text = rest;
    }
    sum
}

impl fmt::Display for GoDuration {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let hours = self.0.as_secs() / 3600;
        let minutes = self.0.as_secs() / 60 % 60;
        let seconds = Duration::new(self.0.as_secs() % 60, self.0.subsec_nanos());
        // One division rounds once, so the digits are exact. `as_secs_f64` rounds twice, and turns 1.118 into 1.11799….
        let decimal_seconds = seconds.as_nanos() as f64 / 1e9;
        match (hours, minutes) {
            _ if self.0.is_zero() => write!(out, "0s"),
            (0, 0) => write!(out, "{seconds:?}"),
            (0, _) => write!(out, "{minutes}m{decimal_seconds}s"),
            _ => write!(out, "{hours}h{minutes}m{decimal_seconds}s"),
        }
    }
}

impl Serialize for GoDuration {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for GoDuration {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        keelet_model::quantity::scalar_text(deserializer)?.parse().map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn reads_and_writes_go_forms() {
        for (text, written) in [
            ("0", "0s"),
            ("100ms", "100ms"),
            ("90s", "1m30s"),
            ("61118ms", "1m1.118s"),
            ("1.5h", "1h30m0s"),
            ("4h0m0s", "4h0m0s"),
        ] {
            assert_eq!(text.parse::<GoDuration>().unwrap().to_string(), written);
        }
        for (text, millis) in
            [(".5s", 500), ("1.s", 1000), ("+1s", 1000), ("30s1m", 90_000), ("0.5m1s1s", 32_000), ("2000\u{b5}s", 2)]
        {
            assert_eq!(text.parse(), Ok(GoDuration(Duration::from_millis(millis))), "{text}");
        }
        for text in ["", "10", "-1s", "soon", ".s", "1.2.3s", "1d", "1 s", "9999999h"] {
            assert!(text.parse::<GoDuration>().is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn fuzz_accepted_durations_are_bounded(
            text in r".{0,12}|[+-]?([0-9.]{0,42}(ns|us|ms|s|m|h|.)){1,3}|([0-9]{1,7}(\.[0-9]{0,30})?[smh]){1,3}",
        ) {
            if let Ok(duration) = text.parse::<GoDuration>() {
                prop_assert!(duration.0 <= MAX);
                prop_assert!(!text.contains('-'));
            }
        }

        #[test]
        fn fuzz_the_parts_of_a_duration_add_up(parts in prop::collection::vec((0..100_000u32, 0..UNITS.len()), 1..6)) {
            let text: String = parts.iter().map(|&(count, unit)| format!("{count}{}", UNITS[unit].0)).collect();
            let sum = parts.iter().map(|&(count, unit)| UNITS[unit].1 * count).sum();
            prop_assert_eq!(text.parse(), Ok(GoDuration(sum)));
        }

        #[test]
        fn fuzz_written_durations_read_back(nanos in 0..=i64::MAX as u64, shift in 0..63) {
            let duration = GoDuration(Duration::from_nanos(nanos >> shift));
            prop_assert_eq!(duration.to_string().parse(), Ok(duration));
        }
    }
}
