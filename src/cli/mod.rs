//! The command line.

mod cleanup;
mod completions;
mod config;
mod daemon;
mod doctor;
mod explain;
mod lock;
mod logging;
mod switch;

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use clap::{Arg, ArgMatches, Command};
use keelet_config::flags::Flags;
use keelet_config::{VERSION, flags};
use keelet_host::process::socket_holder;
use keelet_host::with_causes;

/// How a command is spelled, and what it does.
type Subcommand = (fn() -> Command, fn(ArgMatches) -> anyhow::Result<ExitCode>);

const SUBCOMMANDS: &[Subcommand] = &[
    (config::command, |given| config::run(given).map(success)),
    (doctor::command, doctor::run),
    (explain::command, explain::run),
    (cleanup::command, |given| cleanup::run(given).map(success)),
    (switch::activate_command, |given| switch::activate(given).map(success)),
    (switch::deactivate_command, |given| switch::deactivate(given).map(success)),
    (completions::command, |given| completions::run(given).map(success)),
];

/// Does what the process's arguments ask for.
pub fn main() -> ExitCode {
    if std::env::args_os().nth(1).is_some_and(|word| word == socket_holder::COMMAND) {
        return socket_holder::hold().map_or(ExitCode::FAILURE, success);
    }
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
        return run(own);
    }
    let flags = Flags(given);
    if flags.asks_for_version() { print_version().map(success) } else { daemon::run(flags) }
}

fn success((): ()) -> ExitCode {
    ExitCode::SUCCESS
}

fn output_flag() -> Arg {
    Arg::new("output").short('o').long("output").value_parser(["text", "json"]).help("json is for scripts")
}

fn wants_json(given: &ArgMatches) -> bool {
    given.get_one::<String>("output").is_some_and(|format| format == "json")
}

/// kubeadm runs `kubelet --version`, and accepts only upstream's wording.
fn print_version() -> anyhow::Result<()> {
    let is_kubelet = std::env::args_os().next().is_some_and(|program| Path::new(&program).ends_with("kubelet"));
    Ok(writeln!(std::io::stdout(), "{} {VERSION}", if is_kubelet { "Kubernetes" } else { "keelet" })?)
}
