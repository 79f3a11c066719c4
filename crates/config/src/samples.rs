//! Configurations for tests, in this crate and in others.

use crate::Config;
use crate::flags::{self, Flags};

impl Config {
    /// The configuration that these flags give.
    pub fn sample(flags: &str) -> Self {
        Self::load(&Flags::sample(flags)).unwrap()
    }
}

impl Flags {
    pub fn sample(flags: &str) -> Self {
        let line = format!("keelet --hostname-override=N {flags}");
        Self(flags::declare(clap::Command::new("keelet")).try_get_matches_from(line.split_whitespace()).unwrap())
    }
}
