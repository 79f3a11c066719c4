//! Kubernetes resource quantities: `100m`, `1.5Gi`, `2e3`.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_json::Value;

const BINARY_SUFFIXES: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
const DECIMAL_SUFFIXES: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
const MAX_MILLI: i128 = i64::MAX as i128 * 1000;

/// An amount that is not negative, rounded up to thousandths. It keeps its text, so it is written as it was read.
#[derive(Clone, Debug)]
pub struct Quantity {
    milli: i128,
    text: Box<str>,
}

impl Quantity {
    pub fn from_milli(milli: i64) -> Self {
        Self::with_text(milli.into(), if milli % 1000 == 0 { (milli / 1000).to_string() } else { format!("{milli}m") })
    }

    pub fn from_count(count: i64) -> Self {
        Self::with_text(i128::from(count) * 1000, count.to_string())
    }

    /// The text has the largest binary suffix that leaves a whole number.
    pub fn from_bytes(bytes: i64) -> Self {
        let steps = if bytes == 0 { 0 } else { bytes.trailing_zeros() as usize / 10 };
        let suffix = steps.checked_sub(1).and_then(|index| BINARY_SUFFIXES.get(index)).unwrap_or(&"");
        Self::with_text(i128::from(bytes) * 1000, format!("{}{suffix}", bytes >> (10 * steps)))
    }

    fn with_text(milli: i128, text: String) -> Self {
        Self { milli, text: text.into() }
    }

    /// Returns thousandths of a unit, capped at `i64::MAX`.
    pub fn milli(&self) -> i64 {
        self.milli.try_into().unwrap_or(i64::MAX)
    }

    /// Returns whole units, rounded up.
    pub fn value(&self) -> i64 {
        ((self.milli + 999) / 1000).try_into().unwrap_or(i64::MAX)
    }

    /// Rounds up a fraction of a byte, such as `0.1Gi` has. Any other quantity keeps its text.
    pub fn in_whole_bytes(&self) -> Self {
        if self.milli % 1000 == 0 { self.clone() } else { Self::from_bytes(self.value()) }
    }

    /// Returns thousandths of a unit, without the cap of [`Self::milli`].
    pub fn exact_milli(&self) -> i128 {
        self.milli
    }
}

impl PartialEq for Quantity {
    fn eq(&self, other: &Self) -> bool {
        self.milli == other.milli
    }
}

/// The text is not a quantity, or the quantity is negative.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{text:?} is not a quantity such as 100m or 64Mi")]
pub struct ParseQuantityError {
    text: String,
}

impl FromStr for Quantity {
    type Err = ParseQuantityError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let milli = parse_milli(text.trim()).ok_or_else(|| ParseQuantityError { text: text.into() })?;
        Ok(Self::with_text(milli, text.trim().to_owned()))
    }
}

fn parse_milli(text: &str) -> Option<i128> {
    let text = text.strip_prefix('+').unwrap_or(text);
    let (number, suffix) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: i128 = format!("{whole}{fraction}").parse().ok()?;
    let position = |suffixes: &[&str]| suffixes.iter().position(|known| *known == suffix).map(|index| index as i64);
    let (factor, exponent) = match (position(&BINARY_SUFFIXES), position(&DECIMAL_SUFFIXES)) {
        (Some(index), _) => (1i128 << (10 * (index + 1)), 0),
        (_, Some(index)) => (1, 3 * index - 9),
        _ => (1, suffix.strip_prefix(['e', 'E'])?.parse::<i32>().ok()?.into()),
    };
    let exponent = exponent + 3 - fraction.len() as i64;
    let scale = 10u128.saturating_pow(exponent.unsigned_abs().min(99) as u32);
    let amount = digits.saturating_mul(factor).unsigned_abs();
    let milli = if exponent < 0 { amount.div_ceil(scale) } else { amount.saturating_mul(scale) };
    Some(milli.try_into().unwrap_or(MAX_MILLI).min(MAX_MILLI))
}

impl fmt::Display for Quantity {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.text)
    }
}

impl Serialize for Quantity {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.text)
    }
}

impl<'de> Deserialize<'de> for Quantity {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        scalar_text(deserializer)?.parse().map_err(de::Error::custom)
    }
}

/// Reads a value as text, since YAML lets people write it with or without quotes.
pub fn scalar_text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    Ok(match Value::deserialize(deserializer)? {
        Value::String(text) => text,
        other => other.to_string(),
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn reads_every_notation() {
        let cases = [("100m", 100), ("0.5", 500), (".5", 500), ("+2", 2000), ("1k", 1_000_000), ("1.5Ki", 1_536_000)];
        for (text, milli) in
            cases.into_iter().chain([("2e3", 2_000_000), ("1E-3", 1), ("1n", 1), ("1e-999", 1), ("0e999", 0)])
        {
            assert_eq!(text.parse::<Quantity>().unwrap().milli(), milli, "{text}");
        }
        assert_eq!("1500m".parse::<Quantity>().unwrap().value(), 2);
        assert_eq!("99999Ei".parse::<Quantity>().unwrap().value(), i64::MAX);
        for text in ["", "Mi", "1MB", "1mi", "-1", "1.2.3", "1 Gi", "1,5"] {
            assert!(text.parse::<Quantity>().is_err(), "{text}");
        }
    }

    #[test]
    fn writes_canonical_forms() {
        let bytes = [0, 1000, 2048, 3 << 30, (1 << 20) + 1024].map(|bytes| Quantity::from_bytes(bytes).to_string());
        assert_eq!(bytes, ["0", "1000", "2Ki", "3Gi", "1025Ki"]);
        assert_eq!([2000, 1900].map(|milli| Quantity::from_milli(milli).to_string()), ["2", "1900m"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn fuzz_accepted_quantities_are_bounded_and_round_trip(
            text in r".{0,12}|[ +-]?[0-9.]{0,45}([numkMGTPE]i?|[eE][+-]?[0-9]{1,11})?.?",
        ) {
            if let Ok(quantity) = text.parse::<Quantity>() {
                prop_assert!((0..=MAX_MILLI).contains(&quantity.exact_milli()));
                prop_assert_eq!(quantity.to_string(), text.trim());
                let whole = quantity.in_whole_bytes();
                prop_assert!((0..1000).contains(&(whole.exact_milli() - quantity.exact_milli())));
                prop_assert_eq!(whole.to_string().parse::<Quantity>().unwrap(), whole);
            }
        }

        #[test]
        fn fuzz_suffixes_scale_a_quantity(whole in 0..1000i128, thousandths in 0..1000i128, index in 0..5u32) {
            let milli = |suffix: &str| {
                format!("{whole}.{thousandths:03}{suffix}").parse::<Quantity>().unwrap().exact_milli()
            };
            let unscaled = whole * 1000 + thousandths;
            prop_assert_eq!(milli(["Ki", "Mi", "Gi", "Ti", "Pi"][index as usize]), unscaled * 1024i128.pow(index + 1));
            prop_assert_eq!(milli(["k", "M", "G", "T", "P"][index as usize]), unscaled * 1000i128.pow(index + 1));
            prop_assert_eq!(milli(&format!("e{index}")), unscaled * 10i128.pow(index));
            prop_assert_eq!(milli("m"), whole + i128::from(thousandths > 0));
        }

        #[test]
        fn fuzz_written_quantities_read_back(bits in 0..=i64::MAX, shift in 0..63) {
            let number = (bits << shift) & i64::MAX;
            for quantity in [Quantity::from_milli(number), Quantity::from_count(number), Quantity::from_bytes(number)] {
                prop_assert_eq!(quantity.to_string().parse::<Quantity>().unwrap(), quantity);
            }
        }
    }
}
