//! The command line.

mod cleanup;
mod completions;
mod config;
mod daemon;
mod lock;
mod logging;
mod switch;

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use clap::{ArgMatches, Command};

use crate::config::VERSION;
use crate::config::flags::{self, Flags};
use crate::host::with_causes;

/// How a command is spelled, and what it does.
type Subcommand = (fn() -> Command, fn(ArgMatches) -> anyhow::Result<()>);

const SUBCOMMANDS: &[Subcommand] = &[
    (config::command, config::run),
    (cleanup::command, cleanup::run),
    (switch::activate_command, switch::activate),
    (switch::deactivate_command, switch::deactivate),
    (completions::command, completions::run),
];

/// Does what the process's arguments ask for.
pub fn main() -> ExitCode {
    let given = match command_line().try_get_matches() {
        Ok(given) => given,
        Err(usage) => {
            usage.print().ok();
            return ExitCode::from(u8::from(usage.use_stderr()));
        }
    };
    dispatch(given).unwrap_or_else(|error| {
        logging::last_words(&with_causes(&*error));
        ExitCode::FAILURE
    })
}

fn command_line() -> Command {
    flags::declare(Command::new("keelet").about(env!("CARGO_PKG_DESCRIPTION")))
        .subcommands(SUBCOMMANDS.iter().map(|(command, _)| command()))
        .args_conflicts_with_subcommands(true)
}

fn dispatch(mut given: ArgMatches) -> anyhow::Result<ExitCode> {
    if let Some((name, own)) = given.remove_subcommand()
        && let Some((_, run)) = SUBCOMMANDS.iter().find(|(command, _)| command().get_name() == name)
    {
        return run(own).map(|()| ExitCode::SUCCESS);
    }
    let flags = Flags(given);
    if flags.asks_for_version() { print_version().map(|()| ExitCode::SUCCESS) } else { daemon::run(flags) }
}

/// kubeadm runs `kubelet --version`, and accepts only upstream's wording.
fn print_version() -> anyhow::Result<()> {
    let is_kubelet = std::env::args_os().next().is_some_and(|program| Path::new(&program).ends_with("kubelet"));
    Ok(writeln!(std::io::stdout(), "{} {VERSION}", if is_kubelet { "Kubernetes" } else { "keelet" })?)
}
