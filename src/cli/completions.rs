//! `keelet completions`, which prints tab completion for a shell.

use std::io::Write;

use anyhow::Context;
use clap::{Arg, ArgMatches, Command, value_parser};
use clap_complete::Shell;

pub fn command() -> Command {
    Command::new("completions")
        .about("Print a shell's completion script")
        .arg(Arg::new("shell").required(true).value_parser(value_parser!(Shell)))
}

/// Prints the script that completes `command_line`.
pub fn run(matches: ArgMatches, mut command_line: Command) -> anyhow::Result<()> {
    let mut script = Vec::new();
    let shell = *matches.get_one::<Shell>("shell").context("name a shell")?;
    clap_complete::generate(shell, &mut command_line, "keelet", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}
