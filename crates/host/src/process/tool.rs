//! Runs storage tools, such as `mkfs` and `iscsiadm`. They run in the host's mount namespace, and may outlive keelet.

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
const MAX_EXCERPT: usize = 600;
const CHECK_PERIOD: Duration = Duration::from_millis(250);
/// A tool inherits its lock file at this descriptor or a higher one, above those that shells use themselves.
const LOCK_DESCRIPTOR: i32 = 300;

/// A file that each tool locks for as long as it runs, so that the next keelet can wait for it.
///
/// The lock is a POSIX one: it passes through exec, but not to the daemons that a tool may leave behind.
#[derive(Clone)]
pub struct ToolLockFile(pub PathBuf);

impl ToolLockFile {
    /// Prepares a tool that holds this lock while it runs.
    pub fn tool(&self, program: impl AsRef<OsStr>) -> Tool {
        Tool { lock_file: Some(self.0.clone()), ..Tool::new(program) }
    }

    /// Returns the PID of a process that holds the lock.
    pub fn holder(&self) -> io::Result<Option<i32>> {
        let Some(file) = if_present(File::open(&self.0)).on("open", &self.0)? else { return Ok(None) };
        Ok(fcntl_getlk(&file, &FlockType::WriteLock.into())?.map(|lock| Pid::as_raw(lock.pid)))
    }
}

/// A builder for one run of a storage tool.
pub struct Tool {
    command: Command,
    lock_file: Option<PathBuf>,
    deadline: Option<Duration>,
    input: Vec<u8>,
    secrets: Vec<String>,
}

/// The exit code and the output of a tool that has ended.
pub struct ToolOutput {
    program: String,
    /// This is `None` if a signal ended the tool.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    secrets: Vec<String>,
}

impl Tool {
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        Self { command: Command::new(program), lock_file: None, deadline: None, input: Vec::new(), secrets: Vec::new() }
    }

    pub fn arg(self, argument: impl AsRef<OsStr>) -> Self {
        self.args([argument])
    }

    pub fn args(mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.command.args(arguments);
        self
    }

    /// Sets the standard input, which is a file that exists only in memory.
    pub fn input(self, input: &[u8]) -> Self {
        Self { input: input.into(), ..self }
    }

    /// Names secrets that are removed from the tool's output before it goes into an error.
    pub fn redacting(mut self, secrets: impl IntoIterator<Item = String>) -> Self {
        self.secrets.extend(secrets.into_iter().filter(|secret| !secret.is_empty()));
        self
    }

    /// Sets a deadline. Use it only for a tool that changes nothing on the node and does no harm if it is cut short. A
    /// tool without a deadline is never killed.
    pub fn killed_after(self, deadline: Duration) -> Self {
        Self { deadline: Some(deadline), ..self }
    }

    /// Runs the tool and returns its standard output. An exit code other than 0 is an error.
    pub async fn run(self) -> io::Result<String> {
        self.outcome().await?.require_exit_code(&[0])
    }

    /// Runs the tool, and leaves it to the caller to judge the exit code.
    pub async fn outcome(mut self) -> io::Result<ToolOutput> {
        let program = self.command.as_std().get_program().to_string_lossy().into_owned();
        let (code, [stdout, stderr]) = self.wait().await.on("run", &program)?;
        Ok(ToolOutput { program, code, stdout, stderr, secrets: self.secrets })
    }

    async fn wait(&mut self) -> io::Result<(Option<i32>, [String; 2])> {
        // The streams are files because a pipe would break, and kill the tool, when keelet exits. A daemon that the
        // tool leaves behind would also keep a pipe open.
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
            outputs.iter().filter(|output| is_too_long(output)).try_for_each(seal_size)?;
            if self.deadline.is_some_and(|deadline| started.elapsed() > deadline) {
                let group = child.id().and_then(|id| Pid::from_raw(id.cast_signed()));
                if let Some(group) = group {
                    let signalled = kill_process_group(group, Signal::KILL);
                    is_killed |= signalled.is_ok();
                }
            }
        };
        outputs.iter().try_for_each(seal_size)?;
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
            Ok::<_, io::Error>(fcntl_dupfd_cloexec(file, LOCK_DESCRIPTOR)?)
        };
        let lock_file = self.lock_file.as_ref().map(open).transpose()?;
        let prepare = move || {
            if let Some(lock_file) = &lock_file {
                fcntl_setfd(lock_file, FdFlags::empty())?;
                fcntl_lock(lock_file, FlockOperation::NonBlockingLockShared)?;
            }
            Ok(namespace::enter()?)
        };
        // SAFETY: `prepare` makes system calls only. It allocates nothing and takes no lock of this process.
        unsafe { command.pre_exec(prepare) }.process_group(0).kill_on_drop(self.deadline.is_some()).spawn()
    }
}

impl ToolOutput {
    /// Returns the standard output if the tool exited with one of these codes, and otherwise an error that quotes it.
    pub fn require_exit_code(self, codes: &[i32]) -> io::Result<String> {
        if self.code.is_some_and(|code| codes.contains(&code)) {
            return Ok(self.stdout);
        }
        let end = self.code.map_or("was killed".into(), |code| format!("failed with exit code {code}"));
        Err(io::Error::other(format!(
            "{} {end}: {}",
            self.program,
            self.excerpt(&[&*self.stdout, &self.stderr].concat())
        )))
    }

    /// Returns the end of `text` on one line and without secrets, for use in an error.
    pub fn excerpt(&self, text: &str) -> String {
        let text = self.secrets.iter().fold(text.to_owned(), |text, secret| text.replace(secret, "(hidden)"));
        let line = text.split_whitespace().collect::<Vec<_>>().join(" ");
        line[line.ceil_char_boundary(line.len().saturating_sub(MAX_EXCERPT))..].into()
    }
}

fn memory_file() -> io::Result<File> {
    Ok(memfd_create("tool", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?.into())
}

fn is_too_long(output: &File) -> bool {
    output.metadata().is_ok_and(|metadata| metadata.len() > MAX_OUTPUT)
}

/// Stops the file from growing, so that a tool or its daemon cannot fill the memory.
fn seal_size(output: &File) -> io::Result<()> {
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
        let tool = shell("echo bad key; cat /proc/self/fd/0 >&2; exit 3").input(b"s3cret").redacting(["s3cret".into()]);
        assert_eq!(tool.run().await.unwrap_err().to_string(), "sh failed with exit code 3: bad key (hidden)");
    }

    #[tokio::test]
    async fn endless_output_and_a_missed_deadline_are_errors() {
        assert!(shell("exec yes").run().await.unwrap_err().to_string().contains("more than 1 MiB"));
        let silent = shell("sleep 999").killed_after(Duration::ZERO);
        assert_eq!(silent.run().await.unwrap_err().kind(), io::ErrorKind::TimedOut);
    }

    #[tokio::test]
    async fn a_tool_holds_its_lock_and_its_daemon_does_not() {
        let dir = tempfile::tempdir().unwrap();
        let lock_file = ToolLockFile(dir.path().join("lock"));
        let gate = dir.path().join("gate");
        let script = "sleep 999 & echo $$ $!; until [ -e \"$0\" ]; do sleep 0.01; done";
        let watch = async {
            let holder = lock_file.holder().unwrap();
            File::create(&gate).unwrap();
            holder
        };
        let (printed, holder) = tokio::join!(biased; lock_file.tool("sh").args(["-c", script]).arg(&gate).run(), watch);
        let pids: Vec<i32> = printed.unwrap().split_whitespace().map(|pid| pid.parse().unwrap()).collect();
        let after = lock_file.holder().unwrap();
        rustix::process::kill_process(Pid::from_raw(pids[1]).unwrap(), Signal::KILL).unwrap();
        assert_eq!((holder, after), (Some(pids[0]), None));
    }
}
