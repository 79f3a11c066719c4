//! Runs work in the host's mount namespace, which differs from keelet's own if keelet runs in a container.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::OnceLock;

use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

use crate::{IoContext, blocking};

static HOST_NAMESPACE: OnceLock<File> = OnceLock::new();

/// Makes [`on_host`] and child programs use the mount namespace of the host whose root is at `rootfs`. Fails unless the
/// container shares the host's PID namespace, and has the host's `state_dir` at the same path.
pub async fn use_host_namespace(rootfs: &Path, state_dir: &Path) -> io::Result<()> {
    let path = rootfs.join("proc/1/ns/mnt");
    let namespace = File::open(&path).on("open", &path)?;
    HOST_NAMESPACE.get_or_init(|| namespace);
    let identity = |dir: &Path| dir.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()));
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

/// Moves this whole process into the mount namespace of process 1. It must not have started a thread.
pub fn enter_that_of_init() -> io::Result<()> {
    let path = "/proc/1/ns/mnt";
    let namespace = File::open(path).on("open", path)?;
    move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Mount)).on("enter", path)
}

/// Runs blocking work that sees the host's files and mounts.
pub async fn on_host<T, E>(work: impl FnOnce() -> Result<T, E> + Send + 'static) -> Result<T, E>
where
    T: Send + 'static,
    E: From<io::Error> + Send + 'static,
{
    if HOST_NAMESPACE.get().is_none() {
        return blocking(work).await;
    }
    // The work gets a new thread, because the pool's threads must stay in the container's namespace.
    let enter_and_work = move || {
        // SAFETY: this unshares only the thread's root, working directory and umask. File descriptors stay shared.
        unsafe { unshare_unsafe(UnshareFlags::FS) }.and_then(|()| enter()).on("enter", "the host's mount namespace")?;
        work()
    };
    blocking(|| {
        std::thread::Builder::new()
            .spawn(enter_and_work)?
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
    .await
}

/// Makes a command start in the host's mount namespace, so that it is the host's program and uses the host's locks and
/// kernel modules.
pub(crate) fn enter_before_exec(command: &mut tokio::process::Command) {
    // The hook is added only if it is needed, because a command with a hook has to be started by a fork.
    if HOST_NAMESPACE.get().is_some() {
        // SAFETY: `enter` makes one system call. It allocates nothing and takes no lock of this process.
        unsafe { command.pre_exec(|| Ok(enter()?)) };
    }
}

/// Moves the calling thread into the namespace. It makes at most one system call, so it may run between fork and exec.
pub(crate) fn enter() -> rustix::io::Result<()> {
    HOST_NAMESPACE.get().map_or(Ok(()), |host| move_into_link_name_space(host.as_fd(), Some(LinkNameSpaceType::Mount)))
}
