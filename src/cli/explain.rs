//! `keelet explain`: asks the daemon on this node what a pod waits for, or where a Service's traffic goes.

use std::io;
use std::io::Write;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, anyhow};
use clap::{Arg, ArgMatches, Command};
use keelet_config::Paths;

use super::{output_flag, wants_json};
use crate::server::explain::{Answer, PATIENCE, Question, socket_in};

pub fn command() -> Command {
    Command::new("explain")
        .about("Say what a pod or the node waits for, or where a Service's traffic goes")
        .arg(Arg::new("subject").help("NAMESPACE/POD, or service/NAMESPACE/NAME. Without it, the node"))
        .arg(Arg::new("root-dir").long("root-dir").default_value(Paths::DEFAULT_ROOT).help("As the daemon has it"))
        .arg(output_flag())
}

pub fn run(given: ArgMatches) -> anyhow::Result<ExitCode> {
    let text = |name| given.get_one::<String>(name).cloned().unwrap_or_default();
    let socket = socket_in(text("root-dir").as_ref());
    let answer =
        ask(&socket, &Question { subject: text("subject"), as_json: wants_json(&given) }).with_context(|| {
            format!("no answer at {}; this needs root, a running keelet, and its --root-dir", socket.display())
        })?;
    io::stdout().write_all(answer.map_err(|problem| anyhow!(problem))?.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}

fn ask(socket: &Path, question: &Question) -> io::Result<Answer> {
    let mut stream = UnixStream::connect(socket)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(&serde_json::to_vec(question)?)?;
    stream.shutdown(Shutdown::Write)?;
    Ok(serde_json::from_reader(io::BufReader::new(stream))?)
}
