//! Durations as Go writes them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// The longest that Go can hold, about 292 years. Adding it to a clock cannot overflow.
const MAX: Duration = Duration::from_nanos(i64::MAX as u64);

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
        let parsed = text.parse::<jiff::SignedDuration>().ok().and_then(|signed| Duration::try_from(signed).ok());
        parsed
            .filter(|span| *span <= MAX)
            .map(Self)
            .ok_or_else(|| format!("{text:?} is not a duration such as 30s or 1h30m"))
    }
}

impl fmt::Display for GoDuration {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (hours, minutes) = (self.0.as_secs() / 3600, self.0.as_secs() / 60 % 60);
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
        super::quantity::scalar_text(deserializer)?.parse().map_err(de::Error::custom)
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
        for text in ["10", "-1s", "soon", "9999999h"] {
            assert!(text.parse::<GoDuration>().is_err(), "{text}");
        }
    }
}
