//! A small process that keeps a socket open for a while after keelet's end, so that its peer notices nothing.

use std::io;
use std::os::fd::OwnedFd;
use std::process::Stdio;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::process::{Child, Command};

/// The hidden command with which keelet runs as one.
pub const COMMAND: &str = "hold-socket";
const AFTERLIFE: Timespec = Timespec { tv_sec: 120, tv_nsec: 0 };

/// It lets go at once if the child is dropped.
pub fn spawn(socket: OwnedFd) -> io::Result<Child> {
    // By this path it is this very version even after an upgrade, and `pkill keelet` misses it.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("holder").arg(COMMAND).stdin(Stdio::piped()).stdout(socket).stderr(Stdio::null());
    command.process_group(0).kill_on_drop(true).spawn()
}

/// The holder's whole life. Its input ends when keelet does, and its output is the socket.
pub fn hold() -> io::Result<()> {
    io::copy(&mut io::stdin(), &mut io::sink())?;
    poll(&mut [PollFd::new(&io::stdout(), PollFlags::HUP)], Some(&AFTERLIFE))?;
    Ok(())
}
