//! What a directory tree takes of its disk.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use walkdir::WalkDir;

/// After so many files the walk rests, so that a huge tree does not hog the disk.
const STRIDE: usize = 1000;
const REST: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Used {
    pub bytes: i64,
    pub inodes: i64,
}

impl std::iter::Sum for Used {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |a, b| Self { bytes: a.bytes + b.bytes, inodes: a.inodes + b.inodes })
    }
}

/// Follows no symlink, enters no other filesystem, and counts a file with several names once.
/// Files come and go meanwhile, so one that cannot be read is passed over.
pub fn of_tree(root: &Path) -> Used {
    let mut linked = HashSet::new();
    let entries = WalkDir::new(root).same_file_system(true).into_iter().flatten().enumerate();
    let files = entries.filter_map(|(index, entry)| {
        if index % STRIDE == STRIDE - 1 {
            std::thread::sleep(REST);
        }
        entry.metadata().ok().filter(|file| file.is_dir() || file.nlink() == 1 || linked.insert(file.ino()))
    });
    files.map(|file| Used { bytes: file.blocks().cast_signed() * 512, inodes: 1 }).sum()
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
        let used = of_tree(dir.path());
        assert_eq!((used.bytes >> 20, used.inodes), (1, 4));
    }
}
