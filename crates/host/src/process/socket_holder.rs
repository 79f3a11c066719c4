//! A small process that keeps a socket open for a while after keelet exits, so that the peer sees no disconnect.

use std::io;
use std::os::fd::OwnedFd;
use std::process::Stdio;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::process::{Child, Command};

/// The hidden subcommand that runs keelet's binary as a socket holder.
pub const COMMAND: &str = "hold-socket";
const HOLD_TIME: Timespec = Timespec { tv_sec: 120, tv_nsec: 0 };

/// Starts a holder for the socket. Dropping the child kills the holder at once.
pub fn spawn(socket: OwnedFd) -> io::Result<Child> {
    // This path runs the same version even after an upgrade, and gives the process a name that `pkill keelet` misses.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("holder").arg(COMMAND).stdin(Stdio::piped()).stdout(socket).stderr(Stdio::null());
    command.process_group(0).kill_on_drop(true).spawn()
}

/// Runs the holder. Its standard input ends when keelet exits. It then keeps its standard output, which is the socket,
/// open until the peer hangs up or the hold time has passed.
pub fn hold() -> io::Result<()> {
    io::copy(&mut io::stdin(), &mut io::sink())?;
    poll(&mut [PollFd::new(&io::stdout(), PollFlags::HUP)], Some(&HOLD_TIME))?;
    Ok(())
}
