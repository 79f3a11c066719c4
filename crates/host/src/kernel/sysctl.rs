//! Kernel settings that are numbers. Names have slashes, as below `/proc/sys`.

use std::path::Path;
use std::{fs, io};

use crate::IoContext;
use crate::machine::number;

pub fn get(name: &str) -> io::Result<i64> {
    number(Path::new("/proc/sys").join(name))
}

/// Writes only what differs, so that a setting which is right may be read-only.
pub fn ensure(name: &str, value: i64) -> io::Result<()> {
    let path = Path::new("/proc/sys").join(name);
    if get(name)? == value { Ok(()) } else { fs::write(&path, value.to_string()).on("write", path) }
}
