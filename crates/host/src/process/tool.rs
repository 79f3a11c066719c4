//! Programs that work on storage. They run in the host's mount namespace, and may outlive keelet.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::io::{Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Duration;

use rustix::fs::{FlockOperation, MemfdFlags, SealFlags, fcntl_add_seals, fcntl_lock, memfd_create};
use rustix::io::{FdFlags, fcntl_dupfd_cloexec, fcntl_setfd};
use rustix::process::{FlockType, Pid, Signal, fcntl_getlk, kill_process_group};
use tokio::process::Command;
use tokio::time::{Instant, timeout};

use crate::mounts::namespace;
use crate::{IoContext, if_present};

const MAX_OUTPUT: u64 = 1 << 20;
const MAX_QUOTE: usize = 600;
const CHECK_PERIOD: Duration = Duration::from_millis(250);
/// Above the numbers that shells take for themselves.
const LEASE_DESCRIPTOR: i32 = 300;

/// A file that each tool locks for as long as it runs, so that the next keelet can wait for it.
///
/// The lock is a POSIX one: it passes through exec, but not to the daemons that a tool may leave behind.
#[derive(Clone)]
pub struct Lease(pub PathBuf);

impl Lease {
    pub fn tool(&self, program: impl AsRef<OsStr>) -> Tool {
        Tool { lease: Some(self.0.clone()), ..Tool::new(program) }
    }

    /// The id of a process that holds it.
    pub fn holder(&self) -> io::Result<Option<i32>> {
        let Some(file) = if_present(File::open(&self.0)).on("open", &self.0)? else { return Ok(None) };
        Ok(fcntl_getlk(&file, &FlockType::WriteLock.into())?.map(|lock| Pid::as_raw(lock.pid)))
    }
}

pub struct Tool {
    command: Command,
    lease: Option<PathBuf>,
    deadline: Option<Duration>,
    input: Vec<u8>,
    secrets: Vec<String>,
}

pub struct Outcome {
    program: String,
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    secrets: Vec<String>,
}

impl Tool {
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        Self { command: Command::new(program), lease: None, deadline: None, input: Vec::new(), secrets: Vec::new() }
    }

    pub fn arg(self, argument: impl AsRef<OsStr>) -> Self {
        self.args([argument])
    }

    pub fn args(mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.command.args(arguments);
        self
    }

    /// Its standard input, a file that exists only in memory.
    pub fn input(self, input: &[u8]) -> Self {
        Self { input: input.into(), ..self }
    }

    /// Text that must not reach an error, whatever the tool prints.
    pub fn hiding(mut self, secrets: impl IntoIterator<Item = String>) -> Self {
        self.secrets.extend(secrets.into_iter().filter(|secret| !secret.is_empty()));
        self
    }

    /// Only for a tool that changes nothing on the node, and does no harm if it is cut short. Others are never killed.
    pub fn killed_after(self, deadline: Duration) -> Self {
        Self { deadline: Some(deadline), ..self }
    }

    /// What it prints. It has to succeed.
    pub async fn run(self) -> io::Result<String> {
        self.outcome().await?.expect(&[0])
    }

    pub async fn outcome(mut self) -> io::Result<Outcome> {
        let program = self.command.as_std().get_program().to_string_lossy().into_owned();
        let (code, [stdout, stderr]) = self.wait().await.on("run", &program)?;
        Ok(Outcome { program, code, stdout, stderr, secrets: self.secrets })
    }

    async fn wait(&mut self) -> io::Result<(Option<i32>, [String; 2])> {
        // Files, not pipes: a tool would die of a broken pipe when keelet ends, and its daemons would keep one open.
        let mut stdin = memory_file()?;
        let outputs = [memory_file()?, memory_file()?];
        stdin.write_all(&self.input).and_then(|()| stdin.rewind())?;
        self.command.stdin(stdin).stdout(outputs[0].try_clone()?).stderr(outputs[1].try_clone()?);
        let mut child = self.spawn()?;
        let started = Instant::now();
        let mut is_killed = false;
        let status = loop {
            if let Ok(status) = timeout(CHECK_PERIOD, child.wait()).await {
                break status?;
            }
            outputs.iter().filter(|output| is_too_long(output)).try_for_each(close_to_writes)?;
            if self.deadline.is_some_and(|deadline| started.elapsed() > deadline) {
                let group = child.id().and_then(|id| Pid::from_raw(id.cast_signed()));
                is_killed |= group.is_some_and(|group| kill_process_group(group, Signal::KILL).is_ok());
            }
        };
        outputs.iter().try_for_each(close_to_writes)?;
        match self.deadline {
            Some(deadline) if is_killed => {
                Err(io::Error::new(io::ErrorKind::TimedOut, format!("no answer within {deadline:?}")))
            }
            _ if outputs.iter().any(is_too_long) => Err(io::Error::other("it printed more than 1 MiB")),
            _ => Ok((status.code(), [read(&outputs[0])?, read(&outputs[1])?])),
        }
    }

    fn spawn(&mut self) -> io::Result<tokio::process::Child> {
        let mut command = std::mem::replace(&mut self.command, Command::new(""));
        // Closing any descriptor of a file drops the lock, so the child must inherit just this one.
        let open = |path: &PathBuf| {
            let file = File::options().read(true).append(true).create(true).open(path).on("create", path)?;
            Ok::<_, io::Error>(fcntl_dupfd_cloexec(file, LEASE_DESCRIPTOR)?)
        };
        let lease = self.lease.as_ref().map(open).transpose()?;
        let prepare = move || {
            if let Some(lease) = &lease {
                fcntl_setfd(lease, FdFlags::empty())?;
                fcntl_lock(lease, FlockOperation::NonBlockingLockShared)?;
            }
            Ok(namespace::enter()?)
        };
        // SAFETY: `prepare` makes system calls only. It allocates nothing and takes no lock of this process.
        unsafe { command.pre_exec(prepare) }.process_group(0).kill_on_drop(self.deadline.is_some()).spawn()
    }
}

impl Outcome {
    /// What it printed, if it ended with one of these codes.
    pub fn expect(self, codes: &[i32]) -> io::Result<String> {
        if self.code.is_some_and(|code| codes.contains(&code)) {
            return Ok(self.stdout);
        }
        let end = self.code.map_or("was killed".into(), |code| format!("failed with exit code {code}"));
        Err(io::Error::other(format!(
            "{} {end}: {}",
            self.program,
            self.quote(&[&*self.stdout, &self.stderr].concat())
        )))
    }

    /// The end of some of its output, on one line and without secrets.
    pub fn quote(&self, text: &str) -> String {
        let text = self.secrets.iter().fold(text.to_owned(), |text, secret| text.replace(secret, "(hidden)"));
        let line = text.split_whitespace().collect::<Vec<_>>().join(" ");
        line[line.ceil_char_boundary(line.len().saturating_sub(MAX_QUOTE))..].into()
    }
}

fn memory_file() -> io::Result<File> {
    Ok(memfd_create("tool", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?.into())
}

fn is_too_long(output: &File) -> bool {
    output.metadata().is_ok_and(|facts| facts.len() > MAX_OUTPUT)
}

fn close_to_writes(output: &File) -> io::Result<()> {
    Ok(fcntl_add_seals(output, SealFlags::GROW)?)
}

fn read(output: &File) -> io::Result<String> {
    let mut bytes = vec![0; output.metadata()?.len().try_into().map_err(io::Error::other)?];
    output.read_exact_at(&mut bytes, 0)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str) -> Tool {
        Tool::new("sh").args(["-c", script])
    }

    #[tokio::test]
    async fn a_failure_has_its_cause_but_no_secret() {
        let tool = shell("echo bad key; cat /proc/self/fd/0 >&2; exit 3").input(b"s3cret").hiding(["s3cret".into()]);
        assert_eq!(tool.run().await.unwrap_err().to_string(), "sh failed with exit code 3: bad key (hidden)");
    }

    #[tokio::test]
    async fn floods_and_silence_end() {
        assert!(shell("exec yes").run().await.unwrap_err().to_string().contains("more than 1 MiB"));
        let silent = shell("sleep 999").killed_after(Duration::ZERO);
        assert_eq!(silent.run().await.unwrap_err().kind(), io::ErrorKind::TimedOut);
    }

    #[tokio::test]
    async fn a_tool_holds_its_lease_and_its_daemon_does_not() {
        let dir = tempfile::tempdir().unwrap();
        let lease = Lease(dir.path().join("lease"));
        let gate = dir.path().join("gate");
        let script = "sleep 999 & echo $$ $!; until [ -e \"$0\" ]; do sleep 0.01; done";
        let watch = async {
            let holder = lease.holder().unwrap();
            File::create(&gate).unwrap();
            holder
        };
        let (printed, holder) = tokio::join!(biased; lease.tool("sh").args(["-c", script]).arg(&gate).run(), watch);
        let pids: Vec<i32> = printed.unwrap().split_whitespace().map(|pid| pid.parse().unwrap()).collect();
        let after = lease.holder().unwrap();
        rustix::process::kill_process(Pid::from_raw(pids[1]).unwrap(), Signal::KILL).unwrap();
        assert_eq!((holder, after), (Some(pids[0]), None));
    }
}
