//! What the property tests of this folder's parsers share.

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

/// The seed is fixed, so a failure can be repeated. The variable `PROPTEST_CASES` makes a longer run.
pub fn config() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(12), failure_persistence: None, ..ProptestConfig::default() }
}

/// Generates arbitrary bytes, and copies of valid input in which a few bytes are changed, added, removed or cut off.
pub fn damaged(valid: impl Strategy<Value = Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    let byte = prop_oneof![any::<u8>(), b' '..=b'~'];
    let edits = prop::collection::vec((0..7, any::<Index>(), byte), 1..3);
    let mutated = (valid, edits).prop_map(|(mut bytes, edits)| {
        for (kind, index, byte) in edits {
            let index = index.index(bytes.len() + 1);
            match kind {
                _ if index == bytes.len() => bytes.push(byte),
                0 => bytes.truncate(index),
                1 | 2 => bytes.insert(index, byte),
                3 | 4 => drop(bytes.remove(index)),
                _ => bytes[index] = byte,
            }
        }
        bytes
    });
    prop_oneof![1 => prop::collection::vec(any::<u8>(), 0..64), 7 => mutated]
}
