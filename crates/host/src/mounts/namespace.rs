//! The host's mount namespace. It is our own, unless keelet runs in a container.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::OnceLock;

use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

use crate::{IoContext, blocking};

static HOST: OnceLock<File> = OnceLock::new();

/// From now on, [`on_host`] and tools work in the mount namespace of the host whose root is at `rootfs`.
/// The container must have `state_dir` from the host, at the same path.
pub async fn reach_through(rootfs: &Path, state_dir: &Path) -> io::Result<()> {
    let path = rootfs.join("proc/1/ns/mnt");
    let namespace = File::open(&path).on("open", &path)?;
    HOST.get_or_init(|| namespace);
    let identity = |dir: &Path| dir.metadata().ok().map(|facts| (facts.dev(), facts.ino()));
    let own_dir = identity(state_dir);
    let state_dir = state_dir.to_owned();
    on_host(move || {
        if std::fs::read_link("/proc/self").ok() != Some(std::process::id().to_string().into()) {
            return Err(io::Error::other("the container must share the host's PID namespace"));
        }
        if own_dir.is_none() || own_dir != identity(&state_dir) {
            return Err(io::Error::other(format!("{} must be the host's, at the same path", state_dir.display())));
        }
        Ok(())
    })
    .await
}

/// Runs blocking work that sees the host's files and mounts.
pub async fn on_host<T, E>(work: impl FnOnce() -> Result<T, E> + Send + 'static) -> Result<T, E>
where
    T: Send + 'static,
    E: From<io::Error> + Send + 'static,
{
    if HOST.get().is_none() {
        return blocking(work).await;
    }
    // A thread of its own, because the pool's threads must keep the container's view.
    let moved = move || {
        // SAFETY: this parts only the thread's root and working directory from the others'. Descriptors stay shared.
        unsafe { unshare_unsafe(UnshareFlags::FS) }.and_then(|()| enter()).on("enter", "the host's mount namespace")?;
        work()
    };
    blocking(|| std::thread::Builder::new().spawn(moved)?.join().unwrap_or_else(|why| std::panic::resume_unwind(why)))
        .await
}

/// Has a program be the host's own, with the host's locks and modules.
pub(crate) fn enter_before(command: &mut tokio::process::Command) {
    // Without a hook, starting it needs no fork.
    if HOST.get().is_some() {
        // SAFETY: `enter` makes one system call. It allocates nothing and takes no lock of this process.
        unsafe { command.pre_exec(|| Ok(enter()?)) };
    }
}

/// Makes one system call at most, so it may run between fork and exec.
pub(crate) fn enter() -> rustix::io::Result<()> {
    HOST.get().map_or(Ok(()), |host| move_into_link_name_space(host.as_fd(), Some(LinkNameSpaceType::Mount)))
}
