//! Reads the mount table.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::{IoContext, if_present};

/// This is the thread's table and not the process's, since a thread may have entered the host's mount namespace.
const MOUNTINFO: &str = "/proc/thread-self/mountinfo";

/// One line of the mount table.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Mount {
    pub point: PathBuf,
    /// The filesystem's device number, as `MAJOR:MINOR`.
    pub device: String,
    /// The directory of that filesystem which is mounted here.
    pub root: PathBuf,
    pub source: PathBuf,
    /// This is set if either the mount or its filesystem is read-only.
    pub read_only: bool,
    /// This is set if the mount has shared propagation.
    pub shared: bool,
    pub fs_type: String,
    pub fs_options: String,
}

/// Lists every mount. Each comes after the one that it is mounted on.
pub fn table() -> io::Result<Vec<Mount>> {
    Ok(fs::read(MOUNTINFO).on("read", MOUNTINFO)?.split(|&byte| byte == b'\n').filter_map(parse_line).collect())
}

/// Parses bytes and not text, because a pod can mount on a name that is not UTF-8.
fn parse_line(line: &[u8]) -> Option<Mount> {
    let fields: Vec<&[u8]> = line.split(|&byte| byte == b' ').collect();
    let dash = fields.iter().position(|field| *field == b"-")?;
    let text = |index: usize| Some(String::from_utf8_lossy(fields.get(index)?).into_owned());
    Some(Mount {
        point: unescape(fields.get(4)?),
        device: text(2)?,
        root: unescape(fields.get(3)?),
        source: unescape(fields.get(dash + 2)?),
        read_only: text(5)?.starts_with("ro") || text(dash + 3)?.starts_with("ro"),
        shared: fields.get(6..dash)?.iter().any(|tag| tag.starts_with(b"shared:")),
        fs_type: text(dash + 1)?,
        fs_options: text(dash + 3)?,
    })
}

/// The kernel writes a space, tab, newline or backslash as three octal digits.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut path = Vec::new();
    loop {
        let (byte, rest) = match field {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                ((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'), rest)
            }
            [byte, rest @ ..] => (*byte, rest),
            [] => return OsString::from_vec(path).into(),
        };
        path.push(byte);
        field = rest;
    }
}

/// Lists the mounts at or below `dir`, in an order in which they can be unmounted.
pub fn below(dir: &Path) -> io::Result<Vec<Mount>> {
    let Some(dir) = if_present(fs::canonicalize(dir)).on("resolve", dir)? else { return Ok(Vec::new()) };
    Ok(table()?.into_iter().rev().filter(|mount| mount.point.starts_with(&dir)).collect())
}

/// Returns the topmost mount on `path`. It never touches `path` itself, which would hang if its server is dead.
pub fn at(path: &Path) -> io::Result<Option<Mount>> {
    let Some((parent, name)) = path.parent().zip(path.file_name()) else { return Ok(None) };
    let Some(parent) = if_present(fs::canonicalize(parent)).on("resolve", parent)? else { return Ok(None) };
    let point = parent.join(name);
    Ok(table()?.into_iter().rfind(|mount| mount.point == point))
}

/// Whether `dir` is on another filesystem than its parent. A bind mount within one filesystem goes unnoticed.
pub fn has_own_filesystem(dir: &Path) -> io::Result<bool> {
    let device = |path: &Path| Ok::<_, io::Error>(fs::metadata(path).on("inspect", path)?.dev());
    Ok(device(dir)? != device(&dir.join(".."))?)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn reads_escaped_and_binary_mount_points() {
        let mount = parse_line(b"36 35 0:9 / /a\\040b\\134\xff rw shared:1 master:2 - tmpfs none rw,size=1k").unwrap();
        assert_eq!(mount.point.into_os_string().into_vec(), b"/a b\\\xff");
        assert_eq!((mount.shared, &*mount.fs_type, &*mount.fs_options), (true, "tmpfs", "rw,size=1k"));
        assert!(!parse_line(b"36 35 0:9 / /a rw - ext4 /dev/a rw").unwrap().shared);
    }

    /// Escapes a path as the kernel does.
    fn escape(path: &[u8]) -> Vec<u8> {
        let escape_byte = |&byte: &u8| match byte {
            b' ' | b'\t' | b'\n' | b'\\' => format!("\\{byte:03o}").into_bytes(),
            _ => vec![byte],
        };
        path.iter().flat_map(escape_byte).collect()
    }

    /// Generates bytes, many of which have a meaning in the mount table.
    fn bytes() -> impl Strategy<Value = Vec<u8>> {
        prop::collection::vec(prop_oneof![any::<u8>(), prop::sample::select(&b" \t\n\\-/0134"[..])], 0..24)
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn fuzz_any_path_survives_the_mount_table(
            paths in [bytes(), bytes(), bytes()],
            shared: bool,
            read_only: bool,
        ) {
            let paths = paths.map(|path| [b"/", &path[..]].concat());
            let [root, point, source] = paths.each_ref().map(|path| escape(path));
            let options: &[u8] = if read_only { b"ro,noatime" } else { b"rw,errors=remount-ro" };
            let tag: &[u8] = if shared { b"shared:7" } else { b"master:7" };
            let line = [b"36 35 8:1", &root[..], &point, options, tag, b"- ext4", &source, b"rw"].join(&b' ');

            let mount = parse_line(&line).unwrap();
            prop_assert_eq!([mount.root, mount.point, mount.source].map(|path| path.into_os_string().into_vec()), paths);
            prop_assert_eq!((mount.shared, mount.read_only), (shared, read_only));
            prop_assert_eq!((&*mount.device, &*mount.fs_type), ("8:1", "ext4"));
        }

        #[test]
        fn fuzz_a_damaged_mount_line_needs_all_its_fields(start in 0..60usize, length in 0..60usize, noise in bytes()) {
            let mut line = b"36 35 0:9 / /a\\040b rw shared:1 master:2 - tmpfs none rw,size=1k".to_vec();
            line.splice(start..line.len().min(start + length), noise);
            if let Some(mount) = parse_line(&line) {
                prop_assert!(line.split(|&byte| byte == b' ').count() >= 10);
                prop_assert!(mount.point.as_os_str().len() < line.len());
            }
        }
    }
}
