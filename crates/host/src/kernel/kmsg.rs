//! Follows the kernel's log through `/dev/kmsg`.

use std::fs::File;
use std::io;
use std::io::{ErrorKind, Seek, SeekFrom};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::{IoContext, async_fd};

const PATH: &str = "/dev/kmsg";
/// The kernel refuses a read whose buffer cannot hold the whole record.
const LONGEST_RECORD: usize = 8192;

/// A reader of the messages that the kernel logs after the reader was opened.
pub struct KernelLog {
    device: AsyncFd<OwnedFd>,
    buffer: Vec<u8>,
}

impl KernelLog {
    pub fn open() -> io::Result<Self> {
        let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
        let mut file = File::options().read(true).custom_flags(flags).open(PATH).on("open", PATH)?;
        match file.seek(SeekFrom::End(0)) {
            // A node in a container may have a pipe or the console there, which holds no history to skip.
            Err(error) if error.kind() == ErrorKind::NotSeekable => {}
            other => drop(other.on("skip the history of", PATH)?),
        }
        let device = async_fd::register(file.into(), Interest::READABLE).on("follow", PATH)?;
        Ok(Self { device, buffer: vec![0; LONGEST_RECORD] })
    }

    /// Waits for the next messages.
    pub async fn read(&mut self) -> io::Result<Vec<String>> {
        loop {
            match self.device.async_io(Interest::READABLE, |fd| Ok(rustix::io::read(fd, &mut self.buffer[..])?)).await {
                Ok(0) => return Err(ErrorKind::UnexpectedEof).on("read", PATH),
                Ok(length) => return Ok(messages(&String::from_utf8_lossy(&self.buffer[..length]))),
                // Records were overwritten before they were read. The next read gives the oldest that is left.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
                Err(error) => return Err(error).on("read", PATH),
            }
        }
    }
}

/// A record is `PRIORITY,SEQUENCE,TIME,FLAGS;MESSAGE`, followed by indented lines of properties.
fn messages(records: &str) -> Vec<String> {
    let heads = records.lines().filter(|line| !line.starts_with(' '));
    heads.filter_map(|line| Some(line.split_once(';')?.1.into())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_loses_its_prefix_and_its_properties() {
        assert_eq!(
            messages("6,7,8,-;eth0: up; fast\n DEVICE=a;b\n3,8,9,-,caller=T1;next\n"),
            ["eth0: up; fast", "next"]
        );
    }
}
