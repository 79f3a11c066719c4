//! Tunes glibc's allocator, to keep keelet's resident memory low.

use std::env;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

const TUNABLES: &str = "GLIBC_TUNABLES";
const NO_THREAD_CACHES: &str = "glibc.malloc.tcache_count=0:glibc.pthread.stack_cache_size=0";

/// Starts the program again in this process, without malloc's per-thread caches and without the cache of ended threads'
/// stacks. After a burst of work the first hand out addresses from all over the heap, and what then lives long keeps
/// three more megabytes resident on a node with 50 pods. glibc reads these settings only from the environment.
///
/// It returns in the new program, and also if the operator has set tunables or the restart is not possible. Call this
/// before any thread starts.
pub fn restart_without_thread_caches() {
    match env::var_os(TUNABLES) {
        // SAFETY: no other thread exists yet. The programs that keelet runs are not to inherit the setting.
        Some(value) if value == NO_THREAD_CACHES => unsafe { env::remove_var(TUNABLES) },
        Some(_) => {}
        // SAFETY: it only reads a number. A program with file capabilities loses the variable, and would restart forever.
        None if !cfg!(target_env = "gnu") || unsafe { libc::getauxval(libc::AT_SECURE) } != 0 => {}
        None => {
            let mut arguments = env::args_os();
            let Some(name) = arguments.next() else { return };
            // This is the path as it was given, so a link's name stays the process's name.
            let program = OsStr::from_bytes(rustix::param::linux_execfn().to_bytes());
            let _not_restarted =
                Command::new(program).arg0(name).args(arguments).env(TUNABLES, NO_THREAD_CACHES).exec();
            // SAFETY: it installs no handler. The attempt has reset this signal, which Rust programs ignore.
            unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
        }
    }
}

/// Makes all threads share one malloc arena, since each arena would keep the memory of its own peak. Call this before
/// any thread starts.
pub fn use_one_malloc_arena() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only sets a limit inside the allocator.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// Returns freed memory to the kernel. glibc keeps what was freed in the middle of its heap, and after a burst of work
/// that is most of what the process holds.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes the allocator's own locks, and touches no memory that is in use.
    unsafe {
        libc::malloc_trim(0);
    }
}
