//! Reads and sets numeric sysctls. Their names have slashes, like the paths below `/proc/sys`.

use std::path::Path;
use std::{fs, io};

use crate::IoContext;
use crate::machine::read_number;

pub fn get(name: &str) -> io::Result<i64> {
    read_number(Path::new("/proc/sys").join(name))
}

/// Sets a sysctl only if it differs, so that one which is already right may be read-only.
pub fn ensure(name: &str, value: i64) -> io::Result<()> {
    let path = Path::new("/proc/sys").join(name);
    if get(name)? == value { Ok(()) } else { fs::write(&path, value.to_string()).on("write", path) }
}
