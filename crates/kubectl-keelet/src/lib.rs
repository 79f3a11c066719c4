//! `kubectl keelet`. It reaches the nodes only through the API server, and uses none of the daemon's crates, which are
//! bound to Linux. Each command has a file or a folder of its own.

mod arguments;
mod cluster;
mod completion;
mod config;
mod explain;
mod logs;
mod node;
mod node_report;
mod output;
mod pod;
mod progress;
mod status;
mod switch;

use std::io;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use self::arguments::{Arguments, Command, ConfigCommand};
use self::cluster::Cluster;

/// Does what the process's arguments ask for.
pub fn main() -> ExitCode {
    let run = || tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(dispatch());
    run().unwrap_or_else(|error: anyhow::Error| {
        // A reader such as `head` may go before the output ends.
        if error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe) {
            eprintln!("error: {}", output::printable(&format!("{error:#}")));
        }
        ExitCode::FAILURE
    })
}

async fn dispatch() -> Result<ExitCode> {
    if completion::is_asked_for() {
        return completion::run(&std::env::args().skip(1).collect::<Vec<_>>()).await;
    }
    let Arguments { connection, command } = Arguments::parse();
    let cluster = Cluster::connect(&connection).await?;
    match command {
        Command::Status(arguments) => status::run(&cluster, arguments).await,
        Command::Explain(arguments) => explain::run(&cluster, arguments).await,
        Command::Logs(arguments) => logs::run(&cluster, arguments).await,
        Command::Doctor(arguments) => switch::doctor::run(&cluster, arguments).await,
        Command::Switch(arguments) => switch::run(&cluster, arguments).await,
        Command::Config(ConfigCommand::Diff(arguments)) => config::diff::run(&cluster, arguments).await,
        Command::Config(ConfigCommand::Rollout(arguments)) => config::rollout::run(&cluster, arguments).await,
        Command::Config(ConfigCommand::Undo(arguments)) => config::undo::run(&cluster, arguments).await,
    }
}
