//! Replaces all files of a volume at one instant, in the layout that programs in pods watch for:
//! each top-level name links into `..data`, which links to a directory with the current content.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::{chown, fchown, symlink};
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use jiff::Timestamp;
use keelet_host::files::tree;
use keelet_host::{IoContext, files, mounts};

pub const DATA_LINK: &str = "..data";
const NEW_DATA_LINK: &str = "..data_tmp";

/// One file that is to be written into a volume.
#[derive(Hash)]
pub struct FileProjection {
    pub data: Vec<u8>,
    pub mode: u32,
    pub owner: Option<u32>,
}

/// The files of a volume, keyed by their relative paths.
pub type Payload = BTreeMap<String, FileProjection>;

pub fn is_populated(dir: &Path) -> bool {
    dir.join(DATA_LINK).exists()
}

/// Returns the name of the directory with the current content.
pub fn generation(dir: &Path) -> io::Result<PathBuf> {
    fs::read_link(dir.join(DATA_LINK)).on("read the link", dir.join(DATA_LINK))
}

/// Replaces the volume's files, unless their content is unchanged. Also removes what an interrupted call has left
/// behind.
pub fn write(dir: &Path, payload: &Payload, group: Option<u32>) -> io::Result<()> {
    let payload =
        payload.iter().map(|(path, file)| Ok((validate_path(path)?, file))).collect::<io::Result<BTreeMap<_, _>>>()?;
    let generation = match generation(dir) {
        Ok(generation) if has_payload(&dir.join(DATA_LINK), &payload) => generation,
        _ => swap_in(dir, &payload, group)?,
    };

    let visible: BTreeSet<&Path> = payload.keys().filter_map(|path| path.iter().next()).map(Path::new).collect();
    // A directory with a key's name may be a container's mount point. It is skipped, so that the other keys are still
    // written.
    for name in visible.iter().filter(|name| dir.join(name).symlink_metadata().is_err()) {
        symlink(Path::new(DATA_LINK).join(name), dir.join(name)).on("link", dir.join(name))?;
    }
    for name in files::names_in(dir)? {
        let path = dir.join(&name);
        if name == DATA_LINK || generation == Path::new(&name) || visible.contains(Path::new(&name)) {
            continue;
        }
        // Anything else is a mount point that the runtime made for a volume nested in this one.
        if path.is_symlink() {
            files::remove_file(&path)?;
        } else if name.starts_with("..") {
            remove_except(&path, &bind_mounted_paths(&path)?)?;
        }
    }
    Ok(())
}

/// Returns the paths in a generation that subPath mounts show. They have to be kept, because the runtime cannot mount a
/// deleted file, and a mounted directory would be emptied.
fn bind_mounted_paths(generation: &Path) -> io::Result<Vec<PathBuf>> {
    let inside = |root: &Path| {
        let mut parts = root.iter();
        parts.find(|part| Some(*part) == generation.file_name()).map(|_| generation.join(parts.as_path()))
    };
    Ok(mounts::table()?.iter().filter_map(|mount| inside(&mount.root)).collect())
}

fn remove_except(path: &Path, kept: &[PathBuf]) -> io::Result<()> {
    if kept.iter().any(|kept| kept == path) {
        Ok(())
    } else if path.is_symlink() || !path.is_dir() {
        files::remove_file(path)
    } else if kept.iter().any(|kept| kept.starts_with(path)) {
        files::names_in(path)?.iter().try_for_each(|name| remove_except(&path.join(name), kept))
    } else {
        tree::remove_unmounted(path)
    }
}

fn validate_path(path: &str) -> io::Result<PathBuf> {
    let clean: PathBuf = Path::new(path).components().filter(|part| *part != Component::CurDir).collect();
    let descends = clean.components().all(|part| matches!(part, Component::Normal(_)));
    if !descends || clean.to_str().is_none_or(|text| text.is_empty() || text.starts_with("..")) {
        return Err(io::Error::other(format!(
            "the path {path:?} must be relative, and neither contain nor start with '..'"
        )));
    }
    Ok(clean)
}

fn has_payload(generation: &Path, payload: &BTreeMap<PathBuf, &FileProjection>) -> bool {
    let same = |(path, file): (&PathBuf, &&FileProjection)| {
        keelet_host::files::has_content(&generation.join(path), &file.data)
    };
    payload.iter().all(same) && count_files(generation).is_ok_and(|count| count == payload.len())
}

fn count_files(dir: &Path) -> io::Result<usize> {
    let count = |entry: fs::DirEntry| if entry.file_type()?.is_dir() { count_files(&entry.path()) } else { Ok(1) };
    fs::read_dir(dir)?.map(|entry| count(entry?)).sum()
}

fn swap_in(dir: &Path, payload: &BTreeMap<PathBuf, &FileProjection>, group: Option<u32>) -> io::Result<PathBuf> {
    let generation =
        PathBuf::from(format!("{}{}", Timestamp::now().strftime("..%Y_%m_%d_%H_%M_%S."), fastrand::u32(..)));
    let root = dir.join(&generation);
    if let Err(error) = write_payload(&root, payload, group) {
        tree::remove_unmounted(&root)?;
        return Err(error);
    }
    files::remove_file(&dir.join(NEW_DATA_LINK))?;
    symlink(&generation, dir.join(NEW_DATA_LINK)).on("link", dir.join(NEW_DATA_LINK))?;
    fs::rename(dir.join(NEW_DATA_LINK), dir.join(DATA_LINK)).on("replace", dir.join(DATA_LINK))?;
    Ok(generation)
}

fn write_payload(root: &Path, payload: &BTreeMap<PathBuf, &FileProjection>, group: Option<u32>) -> io::Result<()> {
    let (dir_mode, file_bits) = if group.is_some() { (0o2755, 0o440) } else { (0o755, 0) };
    let parents: BTreeSet<&Path> =
        payload.keys().flat_map(|path| path.ancestors().skip(1)).chain([Path::new("")]).collect();
    for dir in parents.iter().map(|parent| root.join(parent)) {
        fs::create_dir(&dir).on("create", &dir)?;
        chown(&dir, None, group).on("set the group of", &dir)?;
        files::set_mode(&dir, dir_mode)?;
    }
    for (path, file) in payload {
        let written = files::write(&root.join(path), &file.data, file.mode & 0o777 | file_bits)?;
        fchown(written, file.owner, group).on("set the owner of", root.join(path))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn payload(files: &[(&str, &str)]) -> Payload {
        files
            .iter()
            .map(|(path, text)| {
                (path.to_string(), FileProjection { data: text.as_bytes().into(), mode: 0o644, owner: None })
            })
            .collect()
    }

    #[test]
    fn swaps_only_for_a_change_and_leaves_nothing_old() {
        let dir = tempfile::tempdir().unwrap();
        let generation = |files: &[(&str, &str)]| {
            write(dir.path(), &payload(files), None).unwrap();
            fs::read_link(dir.path().join(DATA_LINK)).unwrap()
        };
        let first = generation(&[("a", "1"), ("./d/b", "2"), ("d/c", "3")]);
        fs::create_dir(dir.path().join("..2020_interrupted")).unwrap();
        fs::create_dir(dir.path().join("nested-volume")).unwrap();
        fs::remove_file(dir.path().join("a")).unwrap();
        assert_eq!(generation(&[("a", "1"), ("d/b", "2"), ("d/c", "3")]), first);
        assert_eq!(fs::read_to_string(dir.path().join("a")).unwrap(), "1");

        let second = generation(&[("d/b", "2")]);
        assert_eq!(files::names_in(dir.path()).unwrap(), [second.to_str().unwrap(), DATA_LINK, "d", "nested-volume"]);
        assert_eq!(files::names_in(&dir.path().join("d")).unwrap(), ["b"]);
    }

    #[test]
    fn a_bad_payload_changes_nothing() {
        let dir = tempfile::tempdir().unwrap();
        for path in ["/etc/x", "a/../../x", "..data", "./..x", "", "."] {
            assert!(write(dir.path(), &payload(&[(path, "")]), None).is_err(), "{path}");
        }
        assert!(write(dir.path(), &payload(&[("a", ""), ("a/b", "")]), None).is_err());
        assert_eq!(files::names_in(dir.path()).unwrap(), [""; 0]);
    }
}
