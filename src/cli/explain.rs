//! `keelet explain`, which asks the daemon on this node what a pod waits for, or where a Service's traffic goes.

use std::io;
use std::io::Write;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, bail};
use clap::{Arg, ArgMatches, Command};
use keelet_config::Paths;

use super::output::{output_flag, wants_json};
use crate::server::explain::protocol::{ExplainRequest, ExplainResponse, TIMEOUT, socket_path};

pub fn command() -> Command {
    Command::new("explain")
        .about("Say what a pod or the node waits for, or where a Service's traffic goes")
        .arg(Arg::new("subject").help("NAMESPACE/POD, or service/NAMESPACE/NAME. Without it, the node"))
        .arg(Arg::new("root-dir").long("root-dir").default_value(Paths::DEFAULT_ROOT).help("As the daemon has it"))
        .arg(output_flag())
}

pub fn run(matches: ArgMatches) -> anyhow::Result<ExitCode> {
    let text = |name| matches.get_one::<String>(name).cloned().unwrap_or_default();
    let socket = socket_path(text("root-dir").as_ref());
    let response = send(&socket, &ExplainRequest { subject: text("subject"), as_json: wants_json(&matches) })
        .with_context(|| {
            format!("no answer at {}; this needs root, a running keelet, and its --root-dir", socket.display())
        })?;
    match response {
        ExplainResponse::Report(report) => io::stdout().write_all(report.as_bytes())?,
        ExplainResponse::Error(message) => bail!(message),
    }
    Ok(ExitCode::SUCCESS)
}

fn send(socket: &Path, request: &ExplainRequest) -> io::Result<ExplainResponse> {
    let mut stream = UnixStream::connect(socket)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.write_all(&serde_json::to_vec(request)?)?;
    stream.shutdown(Shutdown::Write)?;
    Ok(serde_json::from_reader(io::BufReader::new(stream))?)
}
