//! Reads and writes files and directories. Written files get exact modes, whatever the umask.

pub mod disk_usage;
pub mod ownership;
pub mod tree;

use std::fs::{DirBuilder, File, OpenOptions, Permissions};
use std::io::{Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::{fs, io};

use crate::{IoContext, if_present};

/// Creates a directory and its missing parents. The umask applies to their mode.
pub fn make_dirs(path: &Path, mode: u32) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(mode).create(path).on("create", path)
}

/// Creates the directories that the file at `path` needs.
pub fn make_parent_dirs(path: &Path, mode: u32) -> io::Result<()> {
    make_dirs(&path.with_file_name(""), mode)
}

pub fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    fs::set_permissions(path, Permissions::from_mode(mode)).on("set the mode of", path)
}

/// Writes in place, so that a bind mount of the file sees the content.
pub fn write(path: &Path, content: &[u8], mode: u32) -> io::Result<File> {
    let mut file =
        OpenOptions::new().write(true).create(true).truncate(true).mode(mode).open(path).on("create", path)?;
    file.write_all(content).on("write", path)?;
    file.set_permissions(Permissions::from_mode(mode)).on("set the mode of", path)?;
    Ok(file)
}

/// Replaces a file atomically. After a crash or a power cut, it has either its old content or the new.
pub fn write_durably(path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    let temporary = path.with_added_extension("draft");
    write(&temporary, content, mode)?.sync_all().on("sync", &temporary)?;
    rename_durably(&temporary, path)
}

/// Renames a file and syncs the directory, so that the rename survives a power cut.
pub fn rename_durably(from: &Path, path: &Path) -> io::Result<()> {
    fs::rename(from, path).on("replace", path)?;
    let parent = path.parent().unwrap_or(Path::new("/"));
    File::open(parent).and_then(|dir| dir.sync_all()).on("sync", parent)
}

pub fn read_text(path: impl AsRef<Path>) -> io::Result<String> {
    fs::read_to_string(&path).on("read", path)
}

/// Opens a file that a pod may have put there. A link would lead to the node's own files, a FIFO would block, and a
/// device may never end, so all but a regular file are refused.
pub fn open_regular(path: &Path) -> io::Result<File> {
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK | libc::O_NOCTTY;
    let file = OpenOptions::new().read(true).custom_flags(flags).open(path).on("open", path)?;
    if !file.metadata().on("open", path)?.is_file() {
        return Err(io::Error::other("it is not a regular file")).on("open", path);
    }
    Ok(file)
}

/// Whether a regular file holds exactly `content`. However large the file is, at most one byte more is read.
pub fn has_content(path: &Path, content: &[u8]) -> bool {
    let mut found = Vec::new();
    let read = open_regular(path).and_then(|file| file.take(content.len() as u64 + 1).read_to_end(&mut found));
    read.is_ok() && found == content
}

/// Reads at most the last `limit` bytes of a regular file.
pub fn read_tail(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let mut file = open_regular(path)?;
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(limit)))?;
    let mut tail = Vec::new();
    file.take(limit).read_to_end(&mut tail).on("read", path)?;
    Ok(tail)
}

/// Returns the sorted names in a directory. A missing directory counts as empty.
pub fn names_in(dir: &Path) -> io::Result<Vec<String>> {
    let entries = if_present(fs::read_dir(dir)).on("list", dir)?.into_iter().flatten();
    let names = entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
    let mut names = names.collect::<io::Result<Vec<_>>>().on("list", dir)?;
    names.sort();
    Ok(names)
}

/// Removes a file. A missing file is not an error.
pub fn remove_file(path: &Path) -> io::Result<()> {
    if_present(fs::remove_file(path)).map(drop).on("remove", path)
}

#[cfg(test)]
mod tests {
    use rustix::fs::{CWD, FileType, Mode, mknodat};

    use super::*;

    #[test]
    fn reads_of_a_pods_files_are_bounded_and_follow_no_link() {
        let dir = tempfile::tempdir().unwrap();
        let at = |name| dir.path().join(name);
        fs::write(at("small"), "abc").unwrap();
        write(&at("huge"), b"abc", 0o600).unwrap().set_len(1 << 40).unwrap();
        std::os::unix::fs::symlink(at("small"), at("link")).unwrap();
        mknodat(CWD, at("fifo"), FileType::Fifo, Mode::RWXU, 0).unwrap();

        let names = ["small", "huge", "link", "fifo", "absent"];
        assert_eq!(names.map(|name| has_content(&at(name), b"abc")), [true, false, false, false, false]);
        let tails = names.map(|name| read_tail(&at(name), 2).ok());
        assert_eq!(tails, [Some(b"bc".to_vec()), Some(vec![0, 0]), None, None, None]);
    }
}
