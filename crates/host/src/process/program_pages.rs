//! Keeps the parts of keelet's own executable that a node does not run out of its resident memory.

use std::ffi::c_void;

/// The kernel's usual amount of neighbouring pages that it maps at a fault.
const STRIPE_BYTES: usize = 64 << 10;

unsafe extern "C" {
    /// The linker puts these at the two ends of the program's code and read-only data.
    static __executable_start: u8;
    static etext: u8;
}

/// Unmaps the program's code and constants, so that those which only the start has needed stay unmapped. The rest comes
/// back from the page cache as it is used.
///
/// Newer kernels map up to 2 MiB of a file at one fault, but never beyond the end of a mapping. So every other stripe
/// gets a flag that has no effect on a file's pages, which makes it a mapping of its own.
pub fn release_startup_code() {
    let start = (&raw const __executable_start).addr().next_multiple_of(STRIPE_BYTES);
    let end = (&raw const etext).addr();
    for (index, stripe) in (start..end.saturating_sub(STRIPE_BYTES)).step_by(STRIPE_BYTES).enumerate() {
        let stripe = std::ptr::without_provenance_mut::<c_void>(stripe);
        // SAFETY: the range is mapped read-only from the executable, so the kernel brings back the same bytes. A call
        // that fails only leaves pages resident.
        unsafe {
            if index % 2 == 1 {
                libc::madvise(stripe, STRIPE_BYTES, libc::MADV_DONTDUMP);
            }
            libc::madvise(stripe, STRIPE_BYTES, libc::MADV_DONTNEED);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_read_only_pages_of_the_executable_are_released() {
        release_startup_code();
        let range = (&raw const __executable_start).addr() as u64..(&raw const etext).addr() as u64;
        let maps = procfs::process::Process::myself().unwrap().maps().unwrap();
        let released: Vec<_> = maps.iter().filter(|map| range.contains(&map.address.0)).collect();
        assert!(released.len() > 10, "{released:?}");
        let program = procfs::process::MMapPath::Path(std::env::current_exe().unwrap());
        assert!(released.iter().all(|map| map.pathname == program && !map.perms.as_str().contains('w')));
    }
}
