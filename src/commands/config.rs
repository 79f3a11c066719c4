//! `keelet config`: what the daemon would run on.

use std::io::Write;

use clap::{ArgMatches, Command};

use crate::config::flags::{self, Flags};
use crate::config::{API_VERSION, Config, KIND};

pub fn command() -> Command {
    flags::declare(Command::new("config").about("Check the daemon's flags and files, and print what they add up to"))
}

pub fn run(given: ArgMatches) -> anyhow::Result<()> {
    let config = Config::load(&Flags(given))?;
    config.warnings.iter().for_each(|warning| eprintln!("keelet: warning: {warning}"));
    let mut fields = config.kubelet.for_display();
    (fields["apiVersion"], fields["kind"]) = (API_VERSION.into(), KIND.into());
    Ok(writeln!(std::io::stdout(), "{fields:#}")?)
}
