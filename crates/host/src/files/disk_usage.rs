//! Measures the disk usage of a directory tree, as `du` does.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use walkdir::WalkDir;

/// The walk pauses after this many files, so that a huge tree does not saturate the disk.
const FILES_BETWEEN_PAUSES: usize = 1000;
const PAUSE: Duration = Duration::from_millis(5);

/// The bytes and inodes that are in use.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct UsedSpace {
    pub bytes: i64,
    pub inodes: i64,
}

impl std::iter::Sum for UsedSpace {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |a, b| Self { bytes: a.bytes + b.bytes, inodes: a.inodes + b.inodes })
    }
}

/// Measures a tree. It follows no symlink, enters no other filesystem, and counts a file with hard links once. A file
/// that cannot be read is skipped, because files come and go during the walk.
pub fn measure_tree(root: &Path) -> UsedSpace {
    let mut seen_inodes = HashSet::new();
    let entries = WalkDir::new(root).same_file_system(true).into_iter().flatten().enumerate();
    let files = entries.filter_map(|(index, entry)| {
        if index % FILES_BETWEEN_PAUSES == FILES_BETWEEN_PAUSES - 1 {
            std::thread::sleep(PAUSE);
        }
        let file = entry.metadata().ok()?;
        if file.is_dir() || file.nlink() == 1 {
            return Some(file);
        }
        let is_first_link = seen_inodes.insert(file.ino());
        is_first_link.then_some(file)
    });
    files.map(|file| UsedSpace { bytes: file.blocks().cast_signed() * 512, inodes: 1 }).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn links_and_holes_take_no_room() {
        let dir = tempfile::tempdir().unwrap();
        let at = |name| dir.path().join(name);
        std::fs::write(at("file"), vec![1; 1 << 20]).unwrap();
        std::fs::hard_link(at("file"), at("again")).unwrap();
        std::os::unix::fs::symlink("/usr", at("away")).unwrap();
        std::fs::File::create(at("hole")).unwrap().set_len(1 << 30).unwrap();
        let used = measure_tree(dir.path());
        assert_eq!((used.bytes >> 20, used.inodes), (1, 4));
    }
}
