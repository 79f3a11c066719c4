//! Files and directories with exact modes, whatever the umask.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use super::{IoContext, if_present};

pub fn make_dirs(path: &Path, mode: u32) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(mode).create(path).on("create", path)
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

/// After a crash or a power cut, the file has either its old content or the new.
pub fn write_durably(path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    let draft = path.with_added_extension("draft");
    write(&draft, content, mode)?.sync_all().on("sync", &draft)?;
    rename_durably(&draft, path)
}

pub fn rename_durably(from: &Path, path: &Path) -> io::Result<()> {
    fs::rename(from, path).on("replace", path)?;
    let parent = path.parent().unwrap_or(Path::new("/"));
    File::open(parent).and_then(|dir| dir.sync_all()).on("sync", parent)
}

pub fn read_text(path: impl AsRef<Path>) -> io::Result<String> {
    fs::read_to_string(&path).on("read", path)
}

/// At most the last `limit` bytes of a file.
pub fn read_tail(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let mut file = File::open(path).on("open", path)?;
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(limit)))?;
    let mut tail = Vec::new();
    file.take(limit).read_to_end(&mut tail).on("read", path)?;
    Ok(tail)
}

/// The sorted names in a directory; none if it is missing.
pub fn names_in(dir: &Path) -> io::Result<Vec<String>> {
    let entries = if_present(fs::read_dir(dir)).on("list", dir)?.into_iter().flatten();
    let names = entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
    let mut names = names.collect::<io::Result<Vec<_>>>().on("list", dir)?;
    names.sort();
    Ok(names)
}

pub fn remove_file(path: &Path) -> io::Result<()> {
    if_present(fs::remove_file(path)).map(drop).on("remove", path)
}
