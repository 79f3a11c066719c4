//! Tunes glibc's allocator, to keep keelet's resident memory low.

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
