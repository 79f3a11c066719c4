//! Durations as Go writes them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// The longest that Go can hold, about 292 years. Adding it to a clock cannot overflow.
const MAX: Duration = Duration::from_nanos(i64::MAX as u64);
/// The micro sign and the Greek letter look alike, and Go takes both.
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct GoDuration(pub Duration);

impl GoDuration {
    pub const fn seconds(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }
}

impl FromStr for GoDuration {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text == "0" {
            return Ok(Self::default());
        }
        let nanos = nanoseconds(text.strip_prefix('+').unwrap_or(text)).filter(|nanos| *nanos <= MAX.as_nanos());
        nanos
            .map(|nanos| Self(Duration::from_nanos_u128(nanos)))
            .ok_or_else(|| format!("{text:?} is not a duration such as 30s or 1h30m"))
    }
}

/// The sum of numbers with units. They may come in any order, and each may have a fraction.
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
        match (hours, minutes) {
            _ if self.0.is_zero() => write!(out, "0s"),
            (0, 0) => write!(out, "{seconds:?}"),
            (0, _) => write!(out, "{minutes}m{}s", seconds.as_secs_f64()),
            _ => write!(out, "{hours}h{minutes}m{}s", seconds.as_secs_f64()),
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
    use super::*;

    #[test]
    fn reads_and_writes_go_forms() {
        for (text, written) in
            [("0", "0s"), ("100ms", "100ms"), ("90s", "1m30s"), ("1.5h", "1h30m0s"), ("4h0m0s", "4h0m0s")]
        {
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
}
