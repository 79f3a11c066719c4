//! The command line: the daemon, and one file for each subcommand.

mod activate;
mod cleanup;
mod completions;
mod config;
mod daemon;
mod doctor;
mod explain;
mod lock_file;
mod logging;
mod output;
mod switch;
mod systemctl;

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use clap::{ArgMatches, Command};
use keelet_config::flags::Flags;
use keelet_config::{Emulation, Options, flags};
use keelet_host::network::resolver;
use keelet_host::process::socket_holder;
use keelet_host::with_causes;

/// A subcommand's declaration, and the function that runs it.
type Subcommand = (fn() -> Command, fn(ArgMatches) -> anyhow::Result<ExitCode>);

const SUBCOMMANDS: &[Subcommand] = &[
    (config::command, |matches| config::run(matches).map(success)),
    (doctor::command, doctor::run),
    (explain::command, explain::run),
    (cleanup::command, |matches| cleanup::run(matches).map(success)),
    (activate::activate_command, |matches| activate::activate(matches).map(success)),
    (activate::deactivate_command, |_| activate::restore_kubelet().map(success)),
    (switch::from_pod::command, switch::from_pod::run),
    (switch::trial::command, switch::trial::run),
    (completions::command, |matches| completions::run(matches, command_line()).map(success)),
];

/// Does what the process's arguments ask for.
pub fn main() -> ExitCode {
    // keelet runs itself with this hidden command, as a helper process that holds a socket open.
    if std::env::args_os().nth(1).is_some_and(|word| word == socket_holder::COMMAND) {
        return socket_holder::hold().map_or(ExitCode::FAILURE, success);
    }
    resolver::read_users_from_files_only();
    let matches = match command_line().try_get_matches() {
        Ok(matches) => matches,
        Err(usage) => {
            usage.print().ok();
            return ExitCode::from(u8::from(usage.use_stderr()));
        }
    };
    dispatch(matches).unwrap_or_else(|error| {
        match error.downcast_ref::<keelet_config::Error>().filter(|_| error.chain().count() == 1) {
            Some(refusals) => refusals.each().for_each(|refusal| logging::print_fatal_error(&refusal)),
            None => logging::print_fatal_error(&with_causes(&*error)),
        }
        ExitCode::FAILURE
    })
}

fn command_line() -> Command {
    flags::declare(Command::new("keelet").about(env!("CARGO_PKG_DESCRIPTION")))
        .subcommands(SUBCOMMANDS.iter().map(|(command, _)| command()))
        .args_conflicts_with_subcommands(true)
}

fn dispatch(mut matches: ArgMatches) -> anyhow::Result<ExitCode> {
    if let Some((name, subcommand_matches)) = matches.remove_subcommand()
        && let Some((_, run)) = SUBCOMMANDS.iter().find(|(command, _)| command().get_name() == name)
    {
        return run(subcommand_matches);
    }
    let flags = Flags(matches);
    if flags.asks_for_version() { print_version(&flags).map(success) } else { daemon::run(flags) }
}

fn success((): ()) -> ExitCode {
    ExitCode::SUCCESS
}

/// kubeadm runs `kubelet --version`, and accepts only upstream's wording.
fn print_version(flags: &Flags) -> anyhow::Result<()> {
    let version = Emulation::load(&Options::of(flags)?, None, &mut Vec::new())?.release().kubelet_version();
    let is_kubelet = std::env::args_os().next().is_some_and(|program| Path::new(&program).ends_with("kubelet"));
    Ok(writeln!(std::io::stdout(), "{} {version}", if is_kubelet { "Kubernetes" } else { "keelet" })?)
}
