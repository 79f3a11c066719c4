//! Reads the systemd journal, through the host's `journalctl`.

use std::io;
use std::process::Stdio;
use std::time::Duration;

use tokio::net::unix::pipe;
use tokio::process::{Child, Command};

use crate::IoContext;
use crate::mounts::namespace;
use crate::process::command;

const TIMEOUT: Duration = Duration::from_secs(30);

/// Returns the names of the services that have entries. There are none on a host without a journal.
pub async fn services() -> Vec<String> {
    let units = command::query(journalctl().arg("--field=_SYSTEMD_UNIT"), &[], TIMEOUT).await.unwrap_or_default();
    String::from_utf8_lossy(&units).lines().filter_map(|unit| unit.strip_suffix(".service")).map(Into::into).collect()
}

/// Returns the name of the service that this process belongs to.
pub fn own_service() -> Option<String> {
    let cgroups = std::fs::read_to_string("/proc/self/cgroup").ok()?;
    let path = cgroups.lines().find(|line| line.starts_with("0::") || line.contains(":name=systemd:"))?;
    path.rsplit('/').find(|name| name.ends_with(".service")).map(Into::into)
}

/// Starts to print the entries of these services, and returns the pipe with them or with journalctl's complaint.
/// Dropping the child kills it.
pub fn read(services: &[String], filters: &[String]) -> io::Result<(Child, pipe::Receiver)> {
    let (reader, writer) = io::pipe()?;
    let mut command = journalctl();
    command.args(["--utc", "--output=short-precise"]).args(filters);
    command.args(services.iter().map(|name| format!("--unit={name}")));
    command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer).kill_on_drop(true);
    Ok((command.spawn().on("run", "journalctl")?, pipe::Receiver::from_owned_fd(reader.into())?))
}

fn journalctl() -> Command {
    let mut command = Command::new("journalctl");
    namespace::enter_before_exec(command.arg("--no-pager"));
    command
}
