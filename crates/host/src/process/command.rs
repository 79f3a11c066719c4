//! Runs programs that are safe to kill. Those that change storage are run by [`super::tool`] instead.

use std::io;
use std::process::Stdio;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;

use crate::IoContext;

const MAX_OUTPUT: u64 = 1 << 20;

/// Returns what a program prints for `input`. It is killed at the timeout, so use this only for programs that change
/// nothing.
pub async fn query(command: &mut Command, input: &[u8], timeout: Duration) -> io::Result<Vec<u8>> {
    run_piped(command, input, timeout, MAX_OUTPUT).await
}

/// Runs a program of the host that reads or writes the kernel's rules, and takes no harm from being killed. Call this
/// within [`crate::blocking`].
pub fn run_blocking(program: &str, arguments: &[&str], input: &str) -> io::Result<String> {
    let mut command = Command::new(program);
    crate::mounts::namespace::enter_before_exec(&mut command);
    let run = run_piped(command.args(arguments), input.as_bytes(), Duration::from_secs(600), 1 << 30);
    let output = tokio::runtime::Handle::current().block_on(run)?;
    Ok(String::from_utf8(output).unwrap_or_else(|other| String::from_utf8_lossy(other.as_bytes()).into()))
}

/// Whether a directory in `PATH` has this program. The program is not run.
pub fn has_program(name: &str) -> bool {
    std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).any(|dir| dir.join(name).is_file())
}

async fn run_piped(command: &mut Command, input: &[u8], timeout: Duration, limit: u64) -> io::Result<Vec<u8>> {
    let program = command.as_std().get_program().to_owned();
    let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = piped.kill_on_drop(true).spawn().on("run", &program)?;
    let stdin = child.stdin.take();
    let stdout = child.stdout.take();
    let stderr = child.stderr.take();
    let write_input = async {
        if let Some(mut stdin) = stdin {
            // A program that does not read its input is judged by its exit code.
            stdin.write_all(input).await.ok();
        }
        Ok(())
    };
    let finish =
        async { tokio::try_join!(write_input, read_pipe(stdout, limit), read_pipe(stderr, MAX_OUTPUT), child.wait()) };
    let outcome = match tokio::time::timeout(timeout, finish).await {
        Ok(Ok(((), output, _, status))) if status.success() => Ok(output),
        Ok(Ok(((), _, errors, status))) => {
            Err(io::Error::other(format!("{status}: {:.1000}", String::from_utf8_lossy(&errors).trim())))
        }
        Ok(Err(error)) => Err(error),
        Err(_) => Err(io::Error::new(io::ErrorKind::TimedOut, format!("no answer within {timeout:?}"))),
    };
    outcome.on("run", &program)
}

async fn read_pipe(pipe: Option<impl AsyncRead + Unpin>, limit: u64) -> io::Result<Vec<u8>> {
    let mut output = Vec::new();
    let Some(pipe) = pipe else { return Ok(output) };
    let length = pipe.take(limit).read_to_end(&mut output).await?;
    if length as u64 == limit {
        return Err(io::Error::other(format!("it printed more than {} MiB", limit >> 20)));
    }
    Ok(output)
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn shell(script: &str) -> io::Result<Vec<u8>> {
        query(Command::new("sh").args(["-c", script]), b"in", Duration::from_secs(20)).await
    }

    #[tokio::test]
    async fn returns_output_or_the_cause() {
        assert_eq!(shell("cat").await.unwrap(), b"in");
        assert_eq!(shell("echo no >&2; exit 3").await.unwrap_err().to_string(), "cannot run sh: exit status: 3: no");
        assert!(shell("exec yes").await.unwrap_err().to_string().contains("more than 1 MiB"));
    }
}
