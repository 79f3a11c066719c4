//! Reads single values from the kernel's files in procfs, sysfs and cgroupfs.

use std::io;
use std::path::Path;

use crate::IoContext;
use crate::files::read_text;

/// Reads a file that holds one number.
pub fn read_number(path: impl AsRef<Path>) -> io::Result<i64> {
    read_text(&path)?.trim().parse().map_err(io::Error::other).on("read", path)
}
